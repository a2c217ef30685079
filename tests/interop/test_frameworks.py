"""Real runs in PyTorch and PaddlePaddle, handed over half way in each direction."""

import warnings

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx.interop import export_state, import_state
from tests import helpers as h

LR, DECAY, HALF = 0.01, 0.1, 7
TRANSPOSE = "kernel"


def rate(count):
    return LR / (1 + 0.1 * count)


def theirs(name, x):
    return np.array(np.asarray(x).T if name == TRANSPOSE else x, order="C")


def require(package):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip(
            package, reason=f"{package} is absent: make test EXTRAS=dev,frameworks"
        )


class Torch:
    convention = "torch"

    def __init__(self, rule, params, named):
        self.lib = torch = require("torch")
        self.weights = {
            k: torch.tensor(theirs(k, x), requires_grad=True) for k, x in params.items()
        }
        given = [(f"net.{k}", w) if named else w for k, w in reversed(self.weights.items())]
        self.names = {f"net.{k}": k for k in params} if named else list(reversed(params))
        options = {"SGD": {"momentum": 0.9}, "AdamW": {"weight_decay": DECAY}}.get(rule, {})
        self.optimizer = getattr(torch.optim, rule)(given, LR, **options)

    def step(self, count, grads):
        self.optimizer.param_groups[0]["lr"] = rate(count)
        for k, w in self.weights.items():
            w.grad = self.lib.tensor(theirs(k, grads[k]))
        self.optimizer.step()

    def load(self, saved):
        self.optimizer.load_state_dict(saved)


class Paddle:
    convention = "paddle"

    def __init__(self, rule, params, named):
        self.lib = paddle = require("paddle")
        self.weights = {}
        for k, x in params.items():
            self.weights[k] = paddle.create_parameter(theirs(k, x).shape, "float32")
            self.weights[k].set_value(theirs(k, x))
        self.names = {w.name: k for k, w in self.weights.items()}
        options = {"AdamW": {"weight_decay": DECAY}, "Lamb": {"lamb_weight_decay": DECAY}}.get(
            rule, {}
        )
        self.scheduler = paddle.optimizer.lr.InverseTimeDecay(LR, 0.1)
        self.optimizer = getattr(paddle.optimizer, rule)(
            self.scheduler, parameters=list(self.weights.values()), **options
        )

    def step(self, count, grads):
        self.scheduler.step(count)
        sum(
            (w * self.lib.to_tensor(theirs(k, grads[k]))).sum() for k, w in self.weights.items()
        ).backward()
        self.optimizer.step()
        self.optimizer.clear_grad()

    def load(self, saved):
        self.optimizer.set_state_dict(saved)


NESTED = ox.skip_nonfinite(
    ox.lazy(ox.param_groups(ox.adam, [{"mask": "bias"}], learning_rate=rate))
)
STOCK = {"betas": (0.9, 0.999)}
NO_COUNT = [(Torch, "SGD"), (Paddle, "Momentum"), (Paddle, "Adagrad")]
PAIRS = [
    (Torch, "SGD", ox.sgd(rate, 0.9), {}),
    (Torch, "SGD", optax.sgd(rate, 0.9), {}),
    (Torch, "SGD", ox.deferred_momentum(rate), {}),
    (Torch, "Adam", NESTED, {}),
    (Torch, "Adam", optax.inject_hyperparams(optax.adam)(rate), {}),
    (Torch, "AdamW", ox.adam(rate, weight_decay=DECAY), {}),
    (Torch, "Adamax", ox.adamax(rate, eps_placement="gradient"), {}),
    (Torch, "Adamax", optax.adamax(rate), {"rule": "adamax"}),
    (Torch, "RAdam", ox.radam(rate), {}),
    (Torch, "Adagrad", ox.adagrad(rate, 0, 1e-10, eps_placement="denominator"), {}),
    (Torch, "Adagrad", optax.adagrad(rate, 0, 1e-20), {}),
    (Paddle, "Adagrad", ox.adagrad(rate, 0, 1e-6, eps_placement="denominator"), {}),
    (Paddle, "Momentum", ox.sgd(rate, 0.9), {}),
    (Paddle, "Adam", NESTED, {}),
    (Paddle, "AdamW", ox.adam(rate, weight_decay=DECAY), {}),
    (Paddle, "AdamW", optax.adamw(rate, weight_decay=DECAY), STOCK),
    (Paddle, "Adamax", ox.adamax(rate), {}),
    (Paddle, "RAdam", ox.radam(rate), {}),
    (Paddle, "Lamb", ox.lamb(rate, weight_decay=DECAY), {}),
]


@pytest.mark.parametrize("direction", ["import", "export"])
@pytest.mark.parametrize(("side", "rule", "tx", "options"), PAIRS)
def test_both_go_on_alike(side, rule, tx, options, direction):
    grads = h.gradients(2 * HALF)
    ours = list(map(h.every_row, grads)) if tx is NESTED else grads

    def current(other):
        return {k: jnp.array(theirs(k, w.detach().numpy())) for k, w in other.weights.items()}

    params, state = h.run(tx, h.tree(), ours[:HALF]) if direction == "export" else (h.tree(), None)
    other = side(rule, params, named="Adam" in rule)
    options = {**options, "names": other.names, "transpose": TRANSPOSE}
    if direction == "export":
        like = other.optimizer.state_dict()
        options |= {"like": like, "learning_rate": rate}
        other.load(export_state(state, params, side.convention, **options))
    else:
        for count in range(HALF):
            other.step(count, grads[count])
        params, step = current(other), HALF if (side, rule) in NO_COUNT else None
        saved = other.optimizer.state_dict()
        state = import_state(saved, tx.init(params), params, side.convention, step=step, **options)
    for count in range(HALF, 2 * HALF):
        other.step(count, grads[count])
    h.assert_close(h.run(tx, params, ours[HALF:], state)[0], current(other), 0, 1e-5)


@pytest.mark.parametrize("package", ["torch", "paddle"])
def test_bfloat16_tensors(package):
    lib, w = require(package), {"w": jnp.ones(2)}
    saved = {"Accl___w": lib.full([2], 1.5, dtype=lib.bfloat16)}
    state = import_state(saved, ox.sgd(0.1, 0.9).init(w), w, "popart", step=1)
    h.assert_close(optax.tree.get(state, "trace")["w"], 1.5)


@pytest.mark.parametrize("rule", ["Adam", "Lamb"])
def test_paddles_second_optimizer_in_float64_after_many_steps(rule, x64):
    paddle = require("paddle")
    w = paddle.create_parameter([2], "float64")
    for steps in (1, 21_000):
        scheduler = paddle.optimizer.lr.InverseTimeDecay(LR, 0.1)
        optimizer = getattr(paddle.optimizer, rule)(scheduler, parameters=[w])
        w.sum().backward()
        for _ in range(steps):
            optimizer.step()
    saved, params = optimizer.state_dict(), {w.name: jnp.ones(2)}
    assert f"{w.name}_moment1_1" in saved
    state = import_state(saved, ox.adam().init(params), params, "paddle")
    assert ox.metrics(state)["step"] == 21_000
    with pytest.raises(ValueError, match="at 0, but the optimizer at step 21000"):
        export_state(state, params, "paddle", like=saved, learning_rate=rate)
    saved["LR_Scheduler"]["last_epoch"] = 21_000
    out = export_state(state, params, "paddle", like=saved, learning_rate=rate)
    assert out.keys() == saved.keys()
    assert out["LR_Scheduler"] == {"last_epoch": 21_000, "last_lr": pytest.approx(rate(21_000))}
