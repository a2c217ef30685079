"""Muon, against optax's, PyTorch's, and an SVD in float64."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers as Numbers

import optaxx as ox
from optaxx.interop import export_state, import_state
from tests import helpers as h

SHAPES = {"bias": (8,), "square": (8, 8), "tall": (24, 8), "wide": (8, 20), "heads": (8, 2, 6)}
NUMBERS = dict.fromkeys(SHAPES) | {"tall": Numbers(1, 0), "heads": Numbers(0, (1, 2))}
SETTINGS = {
    "defaults": {},
    "decay": {
        "weight_decay": 0.1,
        "weight_decay_mask": lambda p: jax.tree.map(lambda x: x.shape[0] == 8, p),
        "adam_weight_decay": 0.2,
        "adam_learning_rate": optax.linear_schedule(0.1, 0.0, 5),
    },
    "plain momentum": {"nesterov": False, "beta": 0.5, "adam_b1": 0.5, "adam_b2": 0.9, "eps": 1e-3},
    "adaptive": {"adaptive": True, "consistent_rms": 0.2, "adam_eps_root": 1e-3},
    "dion": {"ns_coeffs": "dion"},
    "one step": {"ns_steps": 1},
    "nine steps": {"ns_steps": 9, "ns_coeffs": (2.0, -1.5, 0.5)},
    "numbers": {"muon_weight_dimension_numbers": NUMBERS},
    "batch axes": {
        "adaptive": True,
        "muon_weight_dimension_numbers": lambda p: jax.tree.map(
            lambda x: Numbers(-1, 0) if x.ndim > 1 else None, p
        ),
    },
    **{name: {"preconditioning": name} for name in ("spectral", "aol", "schatten")},
}


def moves(tx, shapes=SHAPES, steps=3):
    start = h.tree(0, shapes=shapes)
    with jax.numpy_rank_promotion("allow"):
        end = h.run(tx, start, [h.tree(i + 1, shapes=shapes) for i in range(steps)])[0]
    return optax.tree.sub(end, start)


@pytest.mark.parametrize("name", SETTINGS)
def test_it_takes_optaxs_arguments_and_gives_its_steps(name):
    ours, theirs = (moves(make(0.1, **SETTINGS[name])) for make in (ox.muon, optax.contrib.muon))
    for k, x in theirs.items():
        h.assert_close(ours[k], x, 0, 1e-4 * abs(x).max())


@pytest.mark.parametrize("name", ["muon", "scale_by_muon"])
def test_the_arguments_have_optaxs_order_and_defaults(name):
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(x, name)).parameters.values()
        ]
        for x in (ox, optax.contrib)
    )
    assert ours[: len(theirs)] == theirs


def with_spectrum(values, columns):
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(n, len(values))))[0] for n in (len(values), columns))
    return u, v, ((u * values) @ v.T).astype("float32")


@pytest.mark.parametrize(
    "values",
    [
        np.logspace(0, -2, 256),
        np.logspace(0, -8, 256),
        np.r_[1.0, np.zeros(255)],
        np.r_[1.0, np.full(255, 1e-4)],
        np.r_[np.ones(4), np.zeros(252)],
    ],
    ids=["mild", "steep", "rank 1", "one outlier", "rank 4"],
)
@pytest.mark.parametrize("coefficients", ["standard", "dion"])
def test_an_ill_conditioned_gradient_gets_optaxs_step(values, coefficients):
    g = with_spectrum(values, 1024)[2]
    ours, theirs = (
        jax.jit(tx.update)(g, tx.init(g), g)[0]
        for tx in (make(1.0, coefficients) for make in (ox.muon, optax.contrib.muon))
    )
    assert np.linalg.norm(ours - theirs) < 5e-3 * np.linalg.norm(theirs)


def test_each_singular_value_follows_the_polynomial():
    u, v, g = with_spectrum(s := np.logspace(0, -3, 32), 96)
    s = s / np.linalg.norm(s)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    tx = ox.scale_by_muon()
    h.assert_close(jax.jit(tx.update)(g, tx.init(g))[0], (u * s) @ v.T, 0, 2e-4)


@pytest.mark.parametrize("shape", [(3, 8, 20), (2, 3, 20, 8)])
def test_each_layer_or_expert_is_its_own_matrix_and_an_idle_one_stays(shape):
    g = h.tree(0, shapes={"w": shape})["w"].at[0].set(0)
    tx, alone = ox.muon(0.1, stacked=True, adaptive=True), ox.muon(0.1, adaptive=True)
    got = jax.jit(tx.update)(g, tx.init(g), g)[0].reshape(-1, *shape[-2:])
    one = jax.jit(lambda g: alone.update(g, alone.init(g), g)[0])
    h.assert_close(got, np.stack([one(x) for x in g.reshape(got.shape)]), 1e-3, 1e-4)
    assert not got[0].any()


def test_matrices_chooses_the_leaves_and_summary_shows_it():
    shapes = {"embed": (9, 4), "layers.bias": (3, 4), "layers.kernel": (3, 4, 4), "norm": (4,)}
    tx = ox.muon(0.1, matrices="^(?!embed)", stacked="layers")
    lines = ox.summary(tx, h.tree(0, shapes=shapes)).splitlines()[1:-1]
    assert [line.split()[-1] for line in lines] == ["Adam", "Adam", "Muon", "Adam"]
    adam = moves(optax.adamw(0.1, weight_decay=0, nesterov=True), shapes)
    h.assert_close(moves(tx, shapes)["embed"], adam["embed"], 1e-4)


def test_int8_state_takes_one_byte_and_keeps_the_direction():
    shapes, tx = {"w": (64, 256)}, ox.muon(0.1, state_dtype=jnp.int8)
    state = jax.eval_shape(tx.init, h.tree(0, shapes=shapes))
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) < 1.03 * 64 * 256
    ours, exact = (moves(x, shapes, 20)["w"] for x in (tx, ox.muon(0.1)))
    assert np.linalg.norm(ours - exact) < 0.1 * np.linalg.norm(exact)


def test_a_traced_number_of_steps():
    tx = optax.inject_hyperparams(ox.muon)(0.1, ns_steps=jnp.array(3))
    h.assert_close(moves(tx), moves(ox.muon(0.1, ns_steps=3)), 1e-4, 1e-5)


def test_complex_matrices():
    g = h.tree(0, shapes=SHAPES)["wide"] + 1j * h.tree(1, shapes=SHAPES)["wide"]
    ours, theirs = (
        tx.update(g, tx.init(g), g)[0] for tx in (ox.muon(0.1), optax.contrib.muon(0.1))
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ox.scale_by_muon(), r"'bias' has shape \(8,\)"),
        (lambda: ox.muon(0.1, matrices="heads"), r"'heads' has shape \(8, 2, 6\).*stacked="),
        (lambda: ox.muon(0.1, matrices="haeds"), "matrices='haeds' matches no leaf"),
        (lambda: ox.muon(0.1, "dino"), "ns_coeffs must be"),
        (lambda: ox.muon(0.1, (1, 2)), r"ns_coeffs must have shape"),
        (lambda: ox.muon(0.1, "dion", 4), "has 5 steps, but ns_steps is only 4"),
        (lambda: ox.muon(0.1, beta=1), "beta must"),
        (lambda: ox.muon(0.1, preconditioning="svd"), "preconditioning must"),
        (lambda: ox.muon(0.1, muon_weight_dimension_numbers=Numbers()), "distinct axes of 'bias'"),
        (lambda: ox.muon(0.1, muon_weight_dimension_numbers={"bias": None}), "None for 'heads'"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(make().init, h.tree(0, shapes=SHAPES))


def test_stacked_heads_and_biases_are_not_taken_for_matrices_in_silence():
    with pytest.raises(ValueError, match=r"'bias'.*matrices="):
        jax.eval_shape(ox.muon(0.1).init, {"bias": jnp.ones((2, 32))})
    with pytest.raises(ValueError, match=r"'query'.*attention"):
        jax.eval_shape(ox.muon(0.1, stacked=True).init, {"query": jnp.ones((2, 32, 4, 8))})


def test_a_run_of_pytorch_comes_in_and_goes_back():
    torch = pytest.importorskip("torch")
    shapes = {"bias": (8,), "kernel": (8, 24)}  # In PyTorch's layout.
    weights = {k: torch.zeros(s, requires_grad=True) for k, s in shapes.items()}

    def optimizers():
        muon = torch.optim.Muon([("kernel", weights["kernel"])], 0.1, 0.0, nesterov=False)
        return [muon, torch.optim.Adam([("bias", weights["bias"])], 0.1)]

    def step(theirs, seed):
        for k, g in h.tree(seed, shapes=shapes).items():
            weights[k].grad = torch.tensor(np.array(g))
        before = ours()
        for optimizer in theirs:
            optimizer.step()
        return optax.tree.sub(ours(), before)

    def ours():
        return {k: jnp.array(w.detach().numpy().T) for k, w in weights.items()}

    first, tx = optimizers(), ox.muon(0.1, nesterov=False)
    for seed in range(3):
        step(first, seed)
    saved, params = [x.state_dict() for x in first], ours()
    state = import_state(saved, tx.init(params), params, "torch", transpose=True)
    grads = jax.tree.map(jnp.transpose, h.tree(3, shapes=shapes))
    got, state = jax.jit(tx.update)(grads, state, params)
    for k, x in step(first, 3).items():  # PyTorch iterates in bfloat16.
        assert np.linalg.norm(got[k] - x) < (0.03 if k == "kernel" else 1e-5) * np.linalg.norm(x)

    second = optimizers()
    like = [x.state_dict() for x in second]
    out = export_state(state, params, "torch", like=like, transpose=True, weights=weights)
    for optimizer, own in zip(second, out, strict=True):
        optimizer.load_state_dict(own)
    buffers = (x[0].state[weights["kernel"]]["momentum_buffer"].numpy() for x in (first, second))
    h.assert_close(*buffers)
    with pytest.raises(ValueError, match=r"momentum=0.95, but ours has 0.9\."):
        import_state(saved, ox.muon(0.1, beta=0.9).init(params), params, "torch", transpose=True)


@pytest.mark.parametrize("make", [ox.muon, optax.contrib.muon])
def test_a_groups_lr_scale_reaches_the_rate_of_adam_too(make):
    params = {"kernel": jnp.eye(8), "fast": jnp.ones(4), "slow": jnp.ones(4)}
    rates = {"learning_rate": 0.02, "adam_learning_rate": optax.constant_schedule(1e-3)}
    tx = ox.param_groups(make, [{"mask": "fast", "lr_scale": 10}], **rates)
    with jax.numpy_rank_promotion("allow"):
        updates, _ = jax.jit(tx.update)(params, tx.init(params), params)
    h.assert_close(updates["fast"], 10 * updates["slow"])


def test_a_stack_that_falls_to_adam_is_refused():
    shapes = {"layers": (4, 16, 16), "experts": (8, 16, 16), "conv": (3, 3, 16, 16)}
    params = h.tree(0, shapes=shapes)
    tx = ox.skip_nonfinite(optax.chain(ox.muon(0.02, stacked="^layers")))
    with pytest.raises(ValueError, match="give AdamW to 'experts', which"):
        jax.eval_shape(tx.init, params)
    assert ox.muon(0.02, matrices="^layers", stacked="^layers").init(params)


def test_dimension_numbers_are_checked_only_on_the_chosen_matrices():
    params = {"kernel": jnp.ones((2, 8, 16)), "norm": jnp.ones(8)}
    tx = ox.muon(0.1, matrices="kernel", muon_weight_dimension_numbers=Numbers(-2, -1))
    rules = [line.split()[-1] for line in ox.summary(tx, params).splitlines()[1:3]]
    assert rules == ["Muon", "Adam"]


@pytest.mark.core
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="A CPU refuses this precision before.")
def test_the_short_iteration_ignores_a_coarse_default_precision():
    rng = np.random.default_rng(0)
    g = rng.normal(size=(128, 128)) * np.logspace(0, -3, 128) @ rng.normal(size=(128, 512))
    tx = ox.scale_by_muon()
    expected, _ = h.run(tx, jnp.zeros(g.shape), [jnp.array(g)])
    with jax.default_matmul_precision("F16_F16_F32"):
        h.assert_close(h.run(tx, jnp.zeros(g.shape), [jnp.array(g)])[0], expected)


def test_the_momentum_of_optaxs_muon_moves_over_and_the_run_goes_on_alike():
    params, *grads = (h.tree(seed, shapes={"kernel": (4, 6), "bias": (6,)}) for seed in range(5))
    stock = optax.contrib.muon(0.02)
    with jax.numpy_rank_promotion("allow"):
        steps = h.history(stock, params, grads)
    params, state = steps[1]
    tx = ox.muon(0.02)
    state = import_state(export_state(state, params, "torch"), tx.init(params), params, "torch")
    h.assert_close(h.run(tx, params, grads[2:], state)[0], steps[-1][0], atol=1e-5)


def test_a_schedule_for_a_number_points_to_inject_hyperparams():
    with pytest.raises(TypeError, match=r"beta must be a number.*inject_hyperparams"):
        ox.muon(0.1, beta=optax.linear_schedule(0.85, 0.95, 10))


def test_an_expert_goes_on_stepping_once_it_has_had_a_gradient():
    tx = ox.muon(0.1, stacked=True)
    first = jnp.stack([jnp.eye(8), jnp.zeros((8, 8))])
    (before, _), (after, _) = h.history(tx, 0 * first, [first, *[0 * first] * 20])[-2:]
    moved = abs(after - before).max((1, 2))
    assert moved[0] > 0.05 and moved[1] == 0


@pytest.mark.parametrize("steps", [5, jnp.int32(5)], ids=["static", "traced"])
@pytest.mark.parametrize("shape", [(32, 32), (16, 64)], ids=str)
def test_an_iteration_in_bfloat16_is_near_the_one_in_float32(shape, steps):
    gradient = 1e-12 * h.tree(0, shapes={"w": shape})["w"]
    narrow = ox.scale_by_muon(ns_steps=steps, eps=0.0, ns_dtype=jnp.bfloat16)
    wide = ox.scale_by_muon(ns_steps=steps, eps=0.0)
    actual, expected = (jax.jit(tx.update)(gradient, tx.init(gradient))[0] for tx in (narrow, wide))
    assert actual.dtype == jnp.float32
    assert 1e-3 < jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected) < 0.06


def test_ns_dtype_must_be_a_float():
    with pytest.raises(ValueError, match="ns_dtype must be bfloat16"):
        ox.muon(0.1, ns_dtype=jnp.int8)
