import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import optaxx as ox
from optaxx._trees.paths import named
from tests import helpers as h


def from_flags(percentile, kind):
    args = {"pruning-percentile": percentile, "parameters-to-prune": kind}
    return ox.flags.control_from_args(args).wrap(ox.adam())


@pytest.mark.parametrize(
    "case", h.recording("pytorch_translate")["pruning"], ids=lambda c: c["name"]
)
def test_recorded_masks(case, x64):
    params = h.arrays(case["params"], "float64")
    state = from_flags(case["pruning_percentile"], case["parameters_to_prune"]).init(params)
    # The original would hold a tensor of zeros at zero.
    expected = {
        k: (np.array(x) & np.any(case["params"][k])).tolist() for k, x in case["pruned"].items()
    }
    assert {k: x.tolist() for k, x in named(state.pruned).items()} == expected
    h.assert_close(ox.apply_pruning(params, state), h.arrays(case["params_after"], "float64"), 0, 0)


@given(st.integers(0, 99), st.sampled_from([np.float32, np.float16, jnp.bfloat16]), st.booleans())
def test_agrees_with_numpys_percentile(percentile, dtype, per_tensor):
    params = h.tree(percentile, dtype)
    state = jax.jit(ox.prune(ox.sgd(0.1), percentile, per_tensor=per_tensor).init)(params)
    sizes = {k: abs(np.asarray(params[k], float)) for k in ("kernel", "table")}
    assert state.pruned["bias"] is None
    for name, x in sizes.items():
        pool = x if per_tensor else np.concatenate(list(sizes.values()))
        np.testing.assert_array_equal(state.pruned[name], x < np.percentile(pool, percentile))


WRAPPERS = {
    "plain": lambda tx: tx,
    "lookahead": lambda tx: ox.lookahead(tx, sync_period=3, slow_step_size=0.3),
    "master": ox.master_weights,
}


@pytest.mark.parametrize("gradual", [False, True])
@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("plain", "plain"),
        *((a, b) for w in ("lookahead", "master") for a, b in ((w, "plain"), ("plain", w))),
    ],
)
def test_pruned_weights_stay_exactly_zero(outer, inner, gradual):
    percentile = optax.linear_schedule(10, 60, 8) if gradual else 60
    sgd = ox.sgd(0.1, 0.9, weight_decay=0.1)
    tx = WRAPPERS[outer](ox.prune(WRAPPERS[inner](sgd), percentile, period=2))
    params = h.tree(0, jnp.float16 if "master" in (outer, inner) else np.float32)
    steps = h.history(tx, params, h.sparse_gradients(12))
    for params, state in steps:
        for name, pruned in named(optax.tree.get(state, "pruned")).items():
            np.testing.assert_array_equal(params[name] == 0, pruned)
    sparsity = [ox.metrics(state)["sparsity"] for _, state in steps]
    expected = [percentile(i - i % 2) if gradual else 60 for i in range(12)]
    h.assert_close(np.array(sparsity), np.array(expected) / 100, atol=1 / 96)


def test_a_lazy_table_stays_sparse_and_pruned():
    tx = ox.prune(ox.lazy(ox.adam(0.1)), 50)
    state, grads = tx.init(h.tree()), h.sparse_gradients(3)
    start = ox.apply_pruning(h.tree(), state)
    assert h.is_sparse(tx.update(grads[0], state, start)[0]["table"])
    end, _ = h.run(tx, start, grads, state)
    np.testing.assert_array_equal(end["table"] == 0, start["table"] == 0)


@pytest.mark.parametrize(
    "at_init", [h.tree(9), optax.tree.zeros_like(h.tree())], ids=["random", "zeros"]
)
@pytest.mark.parametrize(
    ("tx", "grads"),
    [
        (ox.prune(ox.adam(0.1), 50), h.gradients(2)),
        (ox.prune(optax.sgd(0.1), 50, per_tensor=True), h.gradients(2)),
        (ox.prune(ox.adam(0.1), lambda step: 50 + step, period=1), h.gradients(2)),
        (ox.skip_nonfinite(ox.prune(ox.adam(0.1), 50)), h.sparse_gradients(2)),
    ],
)
def test_weights_that_are_loaded_after_init_get_their_own_mask(tx, grads, at_init):
    chex.assert_trees_all_equal(
        h.run(tx, h.tree(), grads, tx.init(at_init)), h.run(tx, h.tree(), grads)
    )


def test_apply_pruning_refuses_the_mask_of_other_weights():
    with pytest.raises(ValueError, match=r"'kernel' was taken from other weights.*tx.init"):
        ox.apply_pruning(h.tree(), ox.prune(ox.adam(), 50).init(h.tree(9)))


def test_a_mask_that_has_been_applied_lasts():
    tx = ox.prune(optax.sgd(0.1), 50)
    state = tx.init(h.tree(9))
    rewound = h.tree() | {
        k: jnp.where(state.pruned[k], 0, h.tree()[k]) for k in ("kernel", "table")
    }
    chex.assert_trees_all_equal(h.run(tx, rewound, h.gradients(3), state)[1].pruned, state.pruned)


@pytest.mark.parametrize("percentile", [50, lambda _: 50])
def test_a_leaf_or_a_layer_that_starts_at_zero_is_spared(percentile):
    params = h.tree(shapes={"kernel": (8, 8), "layers": (2, 2, 2), "lora_b": (2, 8)})
    params |= {"layers": params["layers"].at[0].set(0), "lora_b": jnp.zeros((2, 8))}
    tx = ox.prune(ox.adam(0.1), percentile, stacked="layers")
    end, _ = h.run(tx, params, [optax.tree.ones_like(params)] * 3)
    assert end["lora_b"].all() and end["layers"][0].all() and not end["kernel"].all()


def test_biases_and_scales_with_two_axes_are_spared_unless_the_mask_names_them():
    params = h.tree(shapes={"bias": (4, 8), "kernel": (4, 8), "scale": (4, 8)})
    for mask, expected in [(None, [False, True, False]), (True, [True, True, True])]:
        end, _ = h.run(ox.prune(ox.adam(), 50, mask=mask), params, [params])
        assert [not x.all() for x in end.values()] == expected


class Linen(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(5, 2, name="words")(ids)
        return nn.Dense(2, name="out")(nn.RNN(nn.OptimizedLSTMCell(2, name="cell"))(x))


def linen():
    return jax.eval_shape(Linen().init, jax.random.key(0), jnp.zeros((1, 2), int))["params"]


def flax_nnx(cell=nnx.LSTMCell):
    rngs = nnx.Rngs(0)
    layers = {"words": nnx.Embed(5, 2, rngs=rngs), "out": nnx.Linear(2, 2, rngs=rngs)}
    return nnx.state(nnx.Dict(layers, cell=cell(2, 2, rngs=rngs)), nnx.Param)


def equinox():
    key = jax.random.key(0)
    layers = {"words": eqx.nn.Embedding(5, 2, key=key), "out": eqx.nn.Linear(2, 2, key=key)}
    return {**layers, "cell": eqx.nn.LSTMCell(2, 2, key=key)}


@pytest.mark.parametrize(
    "make", [linen, flax_nnx, lambda: flax_nnx(nnx.OptimizedLSTMCell), equinox]
)
def test_the_flag_finds_layers_in_flax_and_equinox(make):
    with jax.numpy_rank_promotion("allow"):
        params = make()
    matrices = {name for name, x in named(params).items() if x.ndim == 2}
    for kind, layer in (("all", ""), ("embed", "words"), ("lstm", "cell"), ("out.", "out")):
        found = set(named(jax.eval_shape(from_flags(50, kind).init, params).pruned))
        pool = named(params) if kind == "out." else matrices
        assert found == {name for name in pool if name.startswith(layer)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ox.prune(ox.adam(), 100), "percentile"),
        (lambda: ox.prune(ox.adam(), 50, mask=False), "selects none"),
        (lambda: from_flags(50, "lstm"), "--parameters-to-prune lstm matches none"),
        (lambda: ox.prune(ox.skip_nonfinite(ox.adam()), 50), "skipped steps"),
        (lambda: ox.lazy(ox.prune(ox.adam(), 50)), "Put prune outside"),
        (lambda: optax.chain(ox.prune(ox.adam(), 50), optax.ema(0.9)), "followed by"),
    ],
)
def test_misuse_raises(make, message):
    with pytest.raises(ValueError, match=message):
        ox.apply_pruning(h.tree(), make().init(h.tree()))
