"""The settings of PyTorch's optimizers, schedulers and scaler that change what a state means."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx.interop import export_state, import_state
from tests import helpers as h
from tests.interop.test_frameworks import require

torch = require("torch")
schedulers = torch.optim.lr_scheduler
W = {"w": jnp.ones((2, 3))}


def theirs(kind, steps=1, **settings):
    w = torch.ones(2, 3, requires_grad=True)
    optimizer, w.grad = getattr(torch.optim, kind)([("w", w)], 0.1, **settings), torch.ones(2, 3)
    for _ in range(steps):
        optimizer.step()
    return w, optimizer


def after(tx, steps):
    return h.scan(tx, W, h.stack([W] * steps))[1]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: schedulers.CosineAnnealingWarmRestarts(x, 20),
        lambda x: schedulers.CosineAnnealingWarmRestarts(x, 5),
        lambda x: schedulers.CosineAnnealingWarmRestarts(x, 2, 2),
        lambda x: schedulers.CosineAnnealingWarmRestarts(x, 3, 3),
        lambda x: schedulers.CosineAnnealingLR(x, 30),
        lambda x: schedulers.StepLR(x, 4),
        lambda x: schedulers.MultiStepLR(x, [3, 16]),
        lambda x: schedulers.ConstantLR(x, total_iters=16),
        lambda x: schedulers.LinearLR(x, total_iters=16),
        lambda x: schedulers.ExponentialLR(x, 0.9),
        lambda x: schedulers.PolynomialLR(x, 30, 2),
        lambda x: schedulers.LambdaLR(x, lambda t: 1 / (1 + t)),
        lambda x: schedulers.MultiplicativeLR(x, lambda t: 0.9),
        lambda x: schedulers.CyclicLR(x, 0.1, 1, 4, cycle_momentum=False),
        lambda x: schedulers.OneCycleLR(x, 1, 30, cycle_momentum=False),
    ],
)
def test_every_scheduler_goes_on_from_an_export(make):
    def rates(optimizer, scheduler, steps):
        for _ in range(steps):
            yield optimizer.param_groups[0]["lr"]
            optimizer.step(), scheduler.step()

    whole = list(rates(optimizer := theirs("Adam", 0)[1], make(optimizer), 22))
    scheduler = make(optimizer := theirs("Adam", 0)[1])
    like = {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    out = export_state(
        after(ox.adam(), 14), W, "torch", like=like, learning_rate=lambda t: whole[t]
    )
    optimizer.load_state_dict(out["optimizer"]), scheduler.load_state_dict(out["scheduler"])
    np.testing.assert_allclose(list(rates(optimizer, scheduler, 8)), whole[14:], rtol=1e-6)


def test_adagrads_lr_decay_is_applied_once():
    def rate(t):
        return 0.1 / (1 + 0.1 * t)

    tx = ox.adagrad(rate, 0.0, 1e-10, eps_placement="denominator")
    (w, optimizer), state = theirs("Adagrad", 0, lr_decay=0.1), after(tx, 30)
    export_state(state, W, "torch", like=optimizer.state_dict())  # Its rate is not out of date.
    out = export_state(state, W, "torch", like=optimizer.state_dict(), learning_rate=rate)
    optimizer.load_state_dict(out)
    optimizer.step()
    h.assert_close(w.detach().numpy(), h.run(tx, W, [W], state)[0]["w"])
    with pytest.raises(ValueError, match="lr_decay"):
        import_state(optimizer.state_dict(), tx.init(W), W, "torch")


INJECTED = optax.inject_hyperparams(optax.sgd)(0.1, 0.5)


@pytest.mark.parametrize(
    ("kind", "settings", "tx", "options", "message"),
    [
        ("Adam", {"maximize": True}, ox.adam(0.1), {}, "maximize"),
        ("Adamax", {"maximize": True}, ox.adamax(0.1), {}, "maximize"),
        ("SGD", {"maximize": True, "momentum": 0.9}, ox.sgd(0.1, 0.9), {}, "maximize"),
        ("SGD", {"momentum": 0.5}, ox.sgd(0.1, 0.9), {}, "momentum=0.5.*Pass momentum="),
        ("SGD", {"momentum": 0.9}, ox.sgd(0.1, 0.5), {"momentum": 0.5}, "0.9, but ours has 0.5"),
        ("SGD", {"momentum": 0.9}, INJECTED, {}, "0.9, but ours has 0.5"),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}, ox.sgd(0.1, 0.9), {}, "dampening=0.5"),
        ("Adam", {"betas": (0.9, 0.95)}, ox.adam(0.1), {}, r"0.95\), .* 0.999\).* b2="),
        ("Adam", {"betas": (0.9, 0.95)}, optax.adam(0.1), {}, "Pass betas="),
        ("Adam", {}, optax.inject_hyperparams(optax.adam)(0.1, b2=0.95), {}, "b2="),
        ("Muon", {"momentum": 0.9}, ox.sgd(0.1, 0.9), {}, "Muon"),
    ],
)
def test_a_setting_that_changes_the_moments_is_refused(kind, settings, tx, options, message):
    saved = theirs(kind, **settings)[1].state_dict()
    for move in (
        functools.partial(import_state, saved, tx.init(W), step=1),
        functools.partial(export_state, tx.init(W), like=saved, learning_rate=0.1),
    ):
        with pytest.raises(ValueError, match=message):
            move(W, "torch", **options)
        with pytest.warns(UserWarning, match=message) as said:
            move(W, "torch", strict=False, **options)
        assert len(said) == 1


def test_an_equal_momentum_passes():
    saved = theirs("SGD", momentum=0.5)[1].state_dict()
    state = import_state(saved, ox.sgd(0.1, 0.5).init(W), W, "torch", step=1, momentum=0.5)
    h.assert_close(optax.tree.get(state, "trace"), W)


def test_a_new_template_with_amsgrad_or_a_cycled_momentum_is_refused():
    state, optimizer = after(ox.adam(0.1, 0.95), 1), theirs("Adam", 0)[1]
    schedulers.OneCycleLR(optimizer, 1, 30)
    with pytest.raises(ValueError, match="cycle_momentum"):
        export_state(state, W, "torch", like=optimizer.state_dict(), learning_rate=0.1)
    like = theirs("Adam", 0, amsgrad=True, betas=(0.95, 0.999))[1].state_dict()
    with pytest.raises(ValueError, match="amsgrad"):
        export_state(state, W, "torch", like=like)


def test_adagrad_may_have_a_parameter_that_never_had_a_gradient():
    a, b = (torch.ones(2, requires_grad=True) for _ in "ab")
    optimizer, params = torch.optim.Adagrad([("a", a), ("b", b)]), dict.fromkeys("ab", jnp.ones(2))
    a.grad = torch.ones(2)
    optimizer.step()
    state = import_state(optimizer.state_dict(), ox.adagrad(0.1).init(params), params, "torch")
    assert ox.metrics(state)["step"] == 1


SCALED = ox.dynamic_loss_scale(ox.adam(0.1))


def with_parts(steps=1, **parts):
    saved = {"optimizer": theirs("Adam", steps)[1].state_dict(), **parts}
    return import_state(saved, SCALED.init(W), W, "torch")


@pytest.mark.parametrize(
    "bad",
    [{"scale": x} for x in (np.nan, np.inf, 0, -1, 1e39, "x")] + [{"_growth_tracker": np.nan}],
)
def test_a_scaler_that_cannot_work_is_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        with_parts(scaler={"scale": 2.0, "_growth_tracker": 0} | bad)


def test_an_overflow_never_raises_an_imported_scale():
    state = with_parts(scaler=torch.amp.GradScaler("cpu", 2.0**-20).state_dict())
    assert h.run(SCALED, W, [{"w": W["w"] * jnp.inf}], state)[1].loss_scale == 2.0**-20


def test_steps_with_no_moments_are_refused():
    with pytest.raises(ValueError, match="state is empty"):
        with_parts(0, scheduler={"last_epoch": 3})


def scaler_after(skips):
    return torch.amp.GradScaler("cpu", 2.0 ** (16 - skips)).state_dict()


@pytest.mark.parametrize(
    ("ticks", "scaler"), [(2, None), (160, None), (21, None), (160, scaler_after(3))]
)
def test_a_scheduler_that_does_not_count_steps_is_refused_both_ways(ticks, scaler):
    optimizer = theirs("Adam", 20)[1]
    scheduler = schedulers.CosineAnnealingLR(optimizer, 200).state_dict() | {"last_epoch": ticks}
    run = {"optimizer": optimizer.state_dict(), "scheduler": scheduler, "scaler": scaler}
    message = f"at {ticks}, but the optimizer at step 20.*Leave the scheduler out"
    with pytest.raises(ValueError, match=message):
        import_state(run, SCALED.init(W), W, "torch", strict=False)
    with pytest.raises(ValueError, match=message):
        export_state(SCALED.init(W), W, "torch", like=run, learning_rate=0.1, strict=False)
    assert ox.metrics(with_parts(20, scaler=scaler))["step"] == 20


def test_a_scheduler_may_be_ahead_by_the_steps_that_the_scaler_skipped():
    state = with_parts(20, scheduler={"last_epoch": 23}, scaler=scaler_after(3))
    assert optax.tree.get(state, "AdamState").count == 20
    assert optax.tree.get(state, "LearningRateState").count == 23


def test_the_scheduler_of_an_sgd_needs_a_step_to_be_checked_against():
    tx, optimizer = ox.sgd(0.1, 0.9), theirs("SGD", 3, momentum=0.9)[1]
    run = {"optimizer": optimizer.state_dict(), "scheduler": {"last_epoch": 3}}
    with pytest.raises(ValueError, match="Pass step="):
        import_state(run, tx.init(W), W, "torch")
    state = import_state(run, tx.init(W), W, "torch", step=3)
    with pytest.raises(ValueError, match="no step to check its scheduler against"):
        export_state(state, W, "torch", like=run, learning_rate=0.1)
