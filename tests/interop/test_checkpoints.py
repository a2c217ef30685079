import io
import pickle

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from safetensors.numpy import load_file, save_file

import optaxx as ox
from optaxx._precision.storage.rounding_noise import Seed
from optaxx._precision.storage.rounding_noise import _mix as mix
from optaxx.interop import export_state, import_state
from tests import helpers as h
from tests.interop import by_layer, compact, format1, format2, stacked
from tests.table import TABLE


def scrambled(state):
    """The state with every entry changed, so that a restore has to supply it."""
    return jax.tree.map(lambda x: ~x if x.dtype == bool else x + 1, state)


def through_orbax(folder, state, template):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", template)


def test_every_state_round_trips_through_safetensors_and_orbax(tmp_path):
    params = h.tree(0, jnp.bfloat16)
    fresh = {name: entry.make(0.1).init(params) for name, entry in TABLE.items()}
    fresh["stopping"] = ox.EarlyStopping().init()
    fresh["bare"] = ox.lamb().init(jnp.ones(2)), ox.deferred_momentum(0.1).init(jnp.ones(2))
    fresh["tuple"] = ox.adam().init((jnp.ones(2), (jnp.ones(3), None)))
    state = scrambled(fresh)
    save_file(export_state(state, params, "optaxx"), tmp_path / "flat")
    flat = import_state(load_file(tmp_path / "flat"), fresh, params, "optaxx")
    for restored in (flat, through_orbax(tmp_path, state, fresh)):
        chex.assert_trees_all_equal(restored, state, strict=True)


def test_names_do_not_depend_on_a_chains_tuples():
    clip, adam, rate = (
        ox.clip_by_global_norm(1.0),
        ox.scale_by_adam(),
        ox.scale_by_learning_rate(0.1),
    )
    params, noise = h.tree(), optax.add_noise(0.1, 0.5, jax.random.key(0))
    nested = optax.chain(optax.chain(clip), optax.chain(ox.adam(0.1), noise, clip))
    flat = optax.chain(clip, adam, rate, noise, clip)
    _, state = h.run(nested, params, h.gradients(2))
    saved = export_state(state, params, "optaxx")
    assert {"Adam.mu/kernel", "Clip.grad_norm", "Clip#2.grad_norm"} < saved.keys()
    moved = import_state(saved, jax.eval_shape(lambda: flat.init(params)), params, "optaxx")
    h.assert_close(
        *(h.run(tx, params, [params], s)[0] for tx, s in ((flat, moved), (nested, state))), 0, 0
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optaxx_format_version": np.array(3)}, "format version 3.*upgrade"),
        ({"optaxx_format_version": "one"}, "format version one"),
        ({"optaxx_format_version": None}, 'not an "optaxx" export'),
        ({"Adam.count": None, "Other.x": 1}, "missing: Adam.count\n  surplus: Other.x"),
        ({"Adam.mu/bias": np.ones(4, np.float16)}, r"is float16\[4\], not float32\[4\]"),
    ],
)
def test_what_does_not_fit_is_refused(change, message):
    params = h.tree()
    state = ox.adam().init(params)
    saved = export_state(state, params, "optaxx") | change
    with pytest.raises(ValueError, match=message):
        import_state({k: v for k, v in saved.items() if v is not None}, state, params, "optaxx")


def test_stock_state_that_our_updates_widened_stays_wide():
    tx, params = optax.chain(ox.clip_by_global_norm(1.0), optax.adam(0.1)), h.tree(0, jnp.bfloat16)
    state = tx.update(params, tx.init(params), params)[1]
    restored = import_state(
        export_state(state, params, "optaxx"), tx.init(params), params, "optaxx"
    )
    chex.assert_trees_all_equal(restored, state, strict=True)


def from_orbax(folder, template):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder / "orbax", template)


def from_export(folder, template):
    return import_state(load_file(folder / "state.safetensors"), template, None, "optaxx")


def from_flax(folder, template):
    return serialization.from_bytes(template, (folder / "state.msgpack").read_bytes())


def from_pickle(folder, template):
    return pickle.loads((folder / "state.pickle").read_bytes())


def noise_of_version_1(seed, shape):
    """No release promises its noise. With that of its own release, a run must go on exactly."""
    position = jnp.zeros(shape, jnp.uint32)
    for axis in range(len(shape)):
        index = jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
        if seed.rows and axis == seed.rows.axis:
            index = jax.lax.broadcast_in_dim(seed.rows.ids.astype(jnp.uint32), shape, (axis,))
        position += index * np.uint32(np.prod(shape[axis + 1 :]))
    return mix(position + mix(mix(seed.count.astype(jnp.uint32)) + jnp.uint32(seed.stream)))


@pytest.mark.parametrize(
    "fixture", [format1, compact, format2, by_layer], ids=lambda x: x.FOLDER.name
)
@pytest.mark.slow
def test_saved_states_still_open_and_mean_the_same(fixture, monkeypatch):
    monkeypatch.setattr(Seed, "bits", noise_of_version_1)
    template = fixture.fresh()
    readers = from_export, from_orbax, from_flax, from_pickle
    saved, *others = (read(fixture.FOLDER, template) for read in readers)
    for other in others:
        assert jax.tree.structure(other) == jax.tree.structure(template)
        chex.assert_trees_all_equal(other, saved)
    h.assert_close(fixture.resume(saved), load_file(fixture.FOLDER / "resumed.safetensors"))


def from_equinox(folder, template):
    eqx.tree_serialise_leaves(file := io.BytesIO(), from_pickle(folder, template))
    file.seek(0)
    return jax.tree.map(lambda _: jnp.load(file), template)


@pytest.mark.parametrize("read", [from_export, from_orbax, from_flax, from_pickle, from_equinox])
def test_version_1s_scales_of_a_stacked_leaf_are_converted_exactly(read):
    template, w = stacked.fresh(), h.tree(0, shapes=stacked.SHAPES)
    old = read(stacked.FOLDER, jax.device_get(template))
    expected = load_file(stacked.FOLDER / "resumed.safetensors")
    for strict in (True, False):
        new = import_state(export_state(old, w, "optaxx"), template, w, "optaxx", strict=strict)
        chex.assert_trees_all_equal_shapes_and_dtypes(new, template)
        np.testing.assert_equal(stacked.moments(new), expected)


def test_a_saved_window_of_the_deberta_recipe_goes_on():
    params, state, end = pickle.loads((format1.FOLDER / "window.pickle").read_bytes())
    tx = ox.recipes.deberta(9, learning_rate=0.1, fp16=True, loss_scale=1, accumulation_steps=3)
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(params))
    h.assert_close(h.run(tx, params, h.gradients(9)[5:], state)[0], end)


AROUND_VERSION_1 = {
    "lazy": ox.lazy,
    "guarded lazy": lambda tx: ox.dynamic_loss_scale(ox.lazy(tx), init_scale=1.0),
    "master weights": lambda tx: ox.master_weights(ox.lazy(tx)),
    "average": lambda tx: ox.average_weights(ox.lazy(tx), 0.9),
    "groups": lambda tx: ox.param_groups(lambda: ox.lazy(tx), []),
    "accumulate": lambda tx: ox.accumulate(tx, 1),
    "lookahead": ox.lookahead,
    "prune": lambda tx: ox.prune(ox.lazy(tx), 10),
    "skip_spikes": ox.skip_spikes,
    "stochastic rounding": lambda tx: ox.lazy(ox.stochastic_rounding(tx)),
}


@pytest.mark.parametrize("name", AROUND_VERSION_1)
def test_version_1s_scales_of_a_stacked_leaf_are_refused_until_converted(name):
    weights = h.tree(0, shapes=stacked.SHAPES)
    old = jax.device_put(from_pickle(stacked.FOLDER, None))
    tx = AROUND_VERSION_1[name](stacked.TX)
    state = AROUND_VERSION_1[name](stacked.TX._replace(init=lambda _: old)).init(weights)
    grads = {"layers": ox.IndexedSlices([1], weights["layers"][:1], stacked.SHAPES["layers"])}

    with pytest.raises(ValueError, match=r"format version 1.*export_state"):
        h.run(tx, weights, [grads], state)
    with pytest.raises(ValueError, match=r"format version 1.*export_state"):
        ox.reset_rows(tx, weights, state, {"layers": [0]}, {"layers": 0.0})

    saved = export_state(state, weights, "optaxx")
    converted = import_state(saved, tx.init(weights), weights, "optaxx")
    end, _ = h.run(tx, weights, [grads], converted)
    assert (end["layers"][1] != weights["layers"][1]).any()
