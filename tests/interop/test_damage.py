"""Exports that were damaged, or went through a format that changes their types."""

import io
import json
import re
import warnings
import zlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx.interop import export_state, import_state
from tests import helpers as h
from tests.table import TABLE, with_small_int8

MISSING = object()
DAMAGE = {
    "lost": lambda x: MISSING,
    "null": lambda x: None,
    "text": lambda x: "x",
    "ragged": lambda x: [[1], [1, 2]],
    "empty": lambda x: np.zeros(0, x.dtype),
    "cut": lambda x: x[:-1] if x.ndim else np.stack([x, x]),
    "doubled": lambda x: np.concatenate([x, x]) if x.ndim else np.stack([x, x]),
    "narrower": lambda x: x[..., :-1] if x.ndim else x[None, None],
    "flat": lambda x: x.ravel(),
    "float16": lambda x: x.astype(np.float32).clip(-6e4, 6e4).astype(np.float16),
    "int16": lambda x: np.zeros(x.shape, np.int16),
    "list": lambda x: x.tolist(),
}


def through_json(saved):
    return json.loads(json.dumps({k: x.tolist() for k, x in saved.items()}))


def through_npz(saved):
    np.savez(file := io.BytesIO(), **saved)
    return np.load(io.BytesIO(file.getvalue()))


def attempt(saved, template, params, convention="optaxx", **options):
    """The state, or `None` after an error, and all that was said."""
    with warnings.catch_warnings(record=True, action="always") as said:
        try:
            state = import_state(saved, template, params, convention, **options)
        except ValueError as error:
            return None, str(error)
    return state, "\n".join(str(x.message) for x in said)


def parts(name):
    """The state, the field and the weight that an array's name has."""
    state, field, path = re.fullmatch(r"(.*?[A-Z][\w#]*)\.(\w+)/?(.*)", name).groups()
    return state, field, re.sub(r"^(codes|scales)\.", "", path)


def is_named(name, message):
    state, field, path = parts(name)
    return any(f"{state}.{field}" in line and path in line for line in message.splitlines())


def same(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


@pytest.mark.parametrize("row", TABLE)
def test_each_outcome_is_right_or_names_the_array(row):
    entry, rng = TABLE[row], np.random.default_rng(zlib.crc32(row.encode()))
    tx, start = entry.make(entry.rate), h.tree(0, entry.dtype)
    params, state = h.run(tx, start, h.sparse_gradients(3))
    template = jax.jit(tx.init)(params)
    good, fresh = (export_state(x, params, "optaxx") for x in (state, template))
    names = [name for name in good if name != "optaxx_format_version"]

    for strict in (True, False):
        for saved in (through_json(good), through_npz(good)):
            restored = import_state(saved, template, params, "optaxx", strict=strict)
            assert all(same(x, good[k]) for k, x in export_state(restored, None, "optaxx").items())

    for _ in range(24):
        name, how = rng.choice(names), rng.choice(list(DAMAGE))
        if how == "float16" and name.startswith("Unknown"):
            continue  # That is no damage: stock state may have been saved in half precision.
        damaged = {
            k: x for k, x in (good | {name: DAMAGE[how](good[name])}).items() if x is not MISSING
        }
        for strict in (True, False):
            restored, said = attempt(damaged, template, params, strict=strict)
            case = name, how, strict, said
            if restored is None:
                is_behind = f"{parts(name)[2]!r} are behind" in said
                assert name in said or is_named(name, said) or is_behind, case
                continue
            got = export_state(restored, None, "optaxx")
            changed = {k for k in names if not same(got[k], good[k])}
            assert not (strict and changed), case
            assert all(is_named(k, said) for k in changed), case
            if re.search(rf"afresh, since [^\n]*{parts(name)[1]}", said) and parts(name)[2]:
                mates = [k for k in names if parts(k)[::2] == parts(name)[::2]]
                # Adam's second moment starts from a typical one, and not from zero.
                floats = [k for k in mates if got[k].dtype.kind != "i" and "Adam.nu" not in k]
                assert all(
                    np.allclose(*(np.float32(x[k]) for x in (got, fresh))) for k in floats
                ), case
    assert all(same(x, fresh[k]) for k, x in export_state(template, None, "optaxx").items())


@pytest.mark.parametrize("row", TABLE)
def test_a_grown_model_keeps_all_that_was_saved(row):
    entry = TABLE[row]
    tx, start = entry.make(entry.rate), h.tree(0, entry.dtype)
    good = export_state(h.run(tx, start, h.sparse_gradients(3))[1], start, "optaxx")
    grown = h.tree(0, entry.dtype, h.SHAPES | {"table": (19, 4), "kernel": (8, 5)})
    restored, said = attempt(good, jax.jit(tx.init)(grown), grown, strict=False)
    for name, x in export_state(restored, None, "optaxx").items():
        old = good[name]
        assert x.shape == old.shape or is_named(name, said)
        if "betas" not in name and not re.search("(codes|scales).kernel", name):
            assert same(x[tuple(map(slice, old.shape))].copy(), old), name


INT8 = with_small_int8(ox.adam(0.1, state_dtype=jnp.int8))


@pytest.mark.parametrize("tx", [INT8, ox.adam(0.1)])
@pytest.mark.parametrize("lost", ["Adam.nu/scales.table", "Adam.mu/codes.table"])
def test_codes_are_never_read_without_their_scales(tx, lost):
    params, state = h.run(INT8, h.tree(), h.gradients(3))
    saved = {k: x for k, x in export_state(state, params, "optaxx").items() if k != lost}
    restored, said = attempt(saved, tx.init(params), params, strict=False)
    assert restored is None and re.search("damaged: Adam..u/table has", said)


@pytest.mark.parametrize("tx", [ox.adam(0.1), optax.adam(0.1), ox.deferred_adam(0.1)])
def test_moments_are_never_read_without_their_count(tx):
    params, state = h.run(tx, h.tree(), h.gradients(3))
    saved = export_state(state, params, "optaxx")
    del saved[name := next(k for k in saved if k.endswith("Adam.count"))]
    restored, said = attempt(saved, tx.init(params), params, strict=False)
    assert restored is None and f"damaged: {name} is missing" in said


@pytest.mark.parametrize("convert", [through_json, through_npz])
@pytest.mark.parametrize("tx", [ox.adam(state_dtype=jnp.bfloat16), optax.adam(0.1), INT8])
def test_narrow_types_come_back_exactly(tx, convert):
    params = h.tree(0, jnp.bfloat16, h.SHAPES | {"nothing": (0, 3)})
    state = h.run(tx, params, [params] * 2)[1]
    saved = convert(export_state(state, params, "optaxx"))
    restored = import_state(saved, tx.init(params), params, "optaxx")
    chex.assert_trees_all_equal(restored, state, strict=True)


def test_a_count_that_does_not_fit_32_bits_is_refused():
    state = ox.adam().init(w := jnp.ones(2))
    saved = export_state(state, w, "optaxx") | {"Adam.count": 2**32 + 3}
    with pytest.raises(ValueError, match=r"Adam.count is int64"):
        import_state(saved, state, w, "optaxx")


@pytest.mark.parametrize("nu", [None, np.ones(1, "float32"), np.ones(2, int)])
def test_foreign_moments_are_kept_only_together(nu):
    tx, w = ox.adamax(), dict.fromkeys("vw", jnp.ones(2))
    saved = dict.fromkeys(["Accl1___v", "Accl2___v", "Accl1___w"], np.ones(2)) | {"Step___w": 3}
    saved |= {} if nu is None else {"Accl2___w": nu}
    state, said = attempt(saved, tx.init(w), w, "popart", strict=False)
    assert "afresh: Accl1___w, Accl2___w" in said
    assert not optax.tree.get(state, "mu")["w"].any()


@pytest.mark.parametrize(
    "tx",
    [
        ox.adam(),
        INT8,
        ox.adagrad(0.1, row_wise=True),
        ox.lazy(ox.adam()),
        ox.lazy(optax.adam(0.1)),
        ox.lazy(ox.adagrad(0.1, row_wise=True)),
        ox.deferred_momentum(0.1),
        ox.master_weights(ox.sgd(1.0)),
        ox.master_weights(ox.sgd(1.0), bits=24),
        ox.accumulate(ox.sgd(1.0), 2),
        ox.average_weights(ox.sgd(1.0), 0.9),
        ox.lookahead(ox.sgd(1.0)),
        ox.prune(ox.sgd(1.0), 50),
    ],
)
@pytest.mark.parametrize("rows", [1, 10, 13])
def test_update_names_the_leaf_and_both_shapes_if_the_state_is_of_another_size(tx, rows):
    old, new = ({"items": jnp.ones((n, 4), jnp.bfloat16)} for n in (rows, 12))
    grads = {"items": ox.IndexedSlices([11], jnp.ones((1, 4)), (12, 4))}
    with pytest.raises(ValueError, match="items") as error:
        jax.eval_shape(tx.update, grads, jax.eval_shape(tx.init, old), new)
    assert all(part in str(error.value) for part in (f"({rows},", "(12,", "state"))
