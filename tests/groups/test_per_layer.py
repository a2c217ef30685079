"""Each layer is stepped as a model of its own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx.interop import export_state, import_state
from tests import helpers as h
from tests.layered_models import DEPTH, stack, with_ends

PARAMS = with_ends(layers=stack(0))
GRADS = [with_ends(layers=stack(seed)) for seed in range(1, 5)]
RULES = {
    "lamb": optax.lamb(0.1),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=4),
    "clip": optax.chain(ox.clip_by_global_norm(0.1), ox.sgd(optax.linear_schedule(1, 0, 9), 0.9)),
    "muon": ox.muon(0.1),
    "injected": optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0, 9)),
    "novograd": optax.novograd(0.1),
}


@pytest.mark.parametrize("name", RULES)
def test_each_layer_moves_as_it_does_alone_and_so_does_the_rest(name):
    rule = RULES[name]
    actual, state = h.run(ox.per_layer(rule, "layers"), PARAMS, GRADS)

    def alone(part):
        return h.run(rule, part(PARAMS), [part(g) for g in GRADS])[0]

    for i in range(DEPTH):
        expected = alone(lambda tree, i=i: jax.tree.map(lambda x: x[i], tree["layers"]))
        h.assert_close(jax.tree.map(lambda x, i=i: x[i], actual["layers"]), expected, atol=1e-5)
    del actual["layers"]
    h.assert_close(actual, alone(lambda tree: {k: tree[k] for k in actual}), atol=1e-5)
    seen = ox.metrics(state)
    assert seen["step"] == 4 and not any(x.ndim for x in seen.values())


def test_it_gives_a_stock_rule_what_stacked_gives_ours():
    ours, state = h.run(ox.lamb(0.1, stacked="layers"), PARAMS, GRADS)
    stock, _ = h.run(ox.per_layer(optax.lamb(0.1), "layers"), PARAMS, GRADS)
    h.assert_close(stock, ours, atol=1e-5)
    _, by_layer = h.run(ox.per_layer(ox.lamb(0.1), "layers"), PARAMS, GRADS)
    h.assert_close(ox.trust_ratios(by_layer), ox.trust_ratios(state), 1e-4)


@pytest.mark.parametrize("rule", [ox.adamw(0.1), optax.adam(optax.linear_schedule(0.1, 0, 9))])
@pytest.mark.parametrize("convention", ["optaxx", "torch"])
def test_a_run_moves_to_it_and_back(rule, convention):
    def moved(state, tx, params):
        options = {"transpose": False} if convention == "torch" else {}
        saved = export_state(state, params, convention, **options)
        return import_state(saved, tx.init(params), params, convention, strict=False, **options)

    by_layer = ox.per_layer(rule, "layers")
    params, state = h.run(rule, PARAMS, GRADS[:2])
    params, state = h.run(by_layer, params, GRADS[2:3], moved(state, by_layer, params))
    params, _ = h.run(rule, params, GRADS[3:], moved(state, rule, params))
    h.assert_close(params, h.run(rule, PARAMS, GRADS)[0])


class TicksState(NamedTuple):
    ticks: jax.Array


def _tick(updates, state, params=None):
    return optax.tree.scale(1 / (1 + state.ticks), updates), TicksState(state.ticks + 1)


WHOLE_STATES = {
    "average": ox.average_weights(ox.adamw(0.1), 0.5),
    "lookahead": ox.lookahead(ox.adamax(0.1), sync_period=3),
    "stock average": optax.chain(optax.lion(0.1), optax.ema(0.5)),
    "injected": optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0, 9)),
    "a user's own count": optax.GradientTransformation(lambda _: TicksState(jnp.int32(0)), _tick),
}


@pytest.mark.parametrize("name", WHOLE_STATES)
def test_all_of_our_own_state_moves_to_it_and_back(name):
    rule = WHOLE_STATES[name]
    by_layer = ox.per_layer(rule, "layers")
    params, state = PARAMS, rule.init(PARAMS)
    for tx, grads in (rule, GRADS[:2]), (by_layer, GRADS[2:3]), (rule, GRADS[3:]):
        saved = export_state(state, params, "optaxx")
        state = import_state(saved, tx.init(params), params, "optaxx", strict=False)
        params, state = h.run(tx, params, grads, state)
    h.assert_close((params, state), h.run(rule, PARAMS, GRADS))


@pytest.mark.parametrize(
    "make",
    [
        lambda mask: ox.adamw(0.1, weight_decay=1.0, mask=mask),
        lambda mask: ox.param_groups(ox.sgd, [{"mask": mask, "lr_scale": 2}], learning_rate=0.1),
    ],
    ids=["decay", "groups"],
)
def test_a_mask_is_checked_against_the_whole_model(make):
    for mask in "kernel", "first":
        actual, _ = h.run(ox.per_layer(make(mask), "layers"), PARAMS, GRADS)
        h.assert_close(actual, h.run(make(mask), PARAMS, GRADS)[0])
    with pytest.raises(ValueError, match="'kernal' matches no leaf"):
        ox.per_layer(make("kernal"), "layers").init(PARAMS)


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [
        (ox.stochastic_rounding(ox.sgd(0.001)), "bfloat16"),
        (ox.sgd(1.0, 0.9, state_dtype="bfloat16"), "float32"),
        (ox.compact_state(optax.sgd(1.0, 0.9)), "float32"),
    ],
    ids=["weights", "state_dtype", "compact_state"],
)
def test_equal_layers_do_not_share_their_rounding_noise(rule, dtype):
    layer = h.tree(0, shapes={"w": (64, 64)})["w"]
    layers = jnp.stack([layer, layer]).astype(dtype)
    end, _ = h.run(ox.per_layer(rule, True), layers, [layers] * 2)
    assert 0.05 < np.mean(end[0] != end[1]) < 0.95


@pytest.mark.parametrize(
    "wrong",
    [
        ox.dynamic_loss_scale(ox.adam()),
        ox.skip_nonfinite(ox.adam()),
        ox.skip_spikes(ox.adam()),
        ox.recipes.popart("sgd", loss_scaling=2),
    ],
    ids=["loss scale", "overflow", "spikes", "static scale"],
)
def test_what_must_see_the_whole_model_is_refused_in_either_part(wrong):
    for tx in ox.per_layer(wrong, "layers"), ox.per_layer(ox.adam(), "layers", rest=wrong):
        with pytest.raises(ValueError, match="Put it outside per_layer"):
            tx.init(PARAMS)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (ox.per_layer(ox.accumulate(ox.adam(), 2), "layers"), "AccumulateState would see one"),
        (ox.per_layer(ox.deferred_adam(), "layers"), "nothing can be deferred"),
        (ox.per_layer(ox.adam(), False), "selects none of"),
        (ox.per_layer(ox.adam(), "scalar"), "'scalar', which has no layers"),
    ],
)
def test_other_mistakes(tx, message):
    with pytest.raises(ValueError, match=message):
        tx.init(PARAMS | {"scalar": jnp.ones(())})


def test_layers_do_not_share_a_stock_rules_noise():
    zeros = optax.tree.zeros_like(PARAMS)
    tx = ox.per_layer(optax.add_noise(1.0, 0.0, jax.random.key(0)), "layers")
    noise = tx.update(zeros, tx.init(PARAMS), PARAMS)[0]["layers"]["bias"]
    assert len(np.unique(noise)) == noise.size


def test_the_summary_shows_each_leafs_rule_and_all_its_state():
    lines = ox.summary(ox.per_layer(ox.muon(0.1, matrices="kernel"), "layers"), PARAMS).splitlines()
    rows = {line.split()[0]: line.split()[-3:] for line in lines}
    assert rows["layers.kernel"] == [str(4 * DEPTH * 8 * 8), "B", "Muon"]
    assert rows["layers.bias"] == [str(2 * 4 * DEPTH * 8), "B", "Adam"]


def test_master_weights_inside_are_read_as_whole_stacks():
    tx = ox.per_layer(ox.master_weights(ox.adam(), bits=24), "layers")
    half = optax.tree.cast(PARAMS, jnp.bfloat16)
    h.assert_close(
        ox.get_master_weights(*ox.set_master_weights(half, tx.init(half), PARAMS)), PARAMS, 1e-4
    )
