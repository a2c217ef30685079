"""The results of the forms for accelerators. `test_accelerators.py` has their programs."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import optaxx as ox
from optaxx._trees.paths import named
from tests import helpers as h
from tests import models

IDS = jnp.array([[1, 5], [1, -2], [99, 0]])


def train(tx, model, layouts=False):
    def loss(params):
        return jnp.sin(model.apply(params, IDS[:2].ravel())).sum()

    def step(params, state):
        params, state = ox.catch_up(params, state, {model.table: IDS})
        return h.stepper(tx)(params, state, ox.sparse_value_and_grad(loss, model.table)(params)[1])

    carry = model.params, tx.init(model.params)
    formats = ox.table_layouts(carry, model.table) if layouts else None
    step = jax.jit(step, out_shardings=formats)
    return step(*step(*jax.device_put(carry, formats)))


@pytest.mark.parametrize("make", models.MODELS)
def test_layouts_cover_a_table_and_its_state_and_change_no_result(make):
    model, tx = make(), ox.lazy(ox.adam(0.1))
    chosen = named(ox.table_layouts((model.params, tx.init(model.params)), model.table))
    assert list(chosen) == [
        f"{owner}.{model.table}" for owner in ("0", "1.inner_state.1.mu", "1.inner_state.1.nu")
    ]
    h.assert_close(train(tx, model, layouts=True), train(tx, model), 0, 0)


def test_a_mask_that_selects_no_table_raises():
    with pytest.raises(ValueError, match="selects no array with two or more axes"):
        ox.table_layouts(h.tree(), "bias")


@pytest.mark.parametrize("tx", [ox.lazy(ox.adam(0.1)), ox.deferred_momentum(0.1, l2_decay=0.1)])
@pytest.mark.slow
def test_a_tpus_forms_give_the_same_result(tx, monkeypatch):
    def as_on_a_tpu(*args, default, **platforms):
        return platforms.get("tpu", default)(*args)

    def run():
        look_up = jax.jit(ox.sparse_value_and_grad(lambda t: jnp.nansum(t.take(IDS, 0) ** 2), True))
        return train(tx, models.linen()), look_up(h.tree()["table"])[0]

    expected = run()
    # A new context, so that no trace is shared with the other tests.
    with monkeypatch.context() as patch, jax.make_user_context()("as on a TPU"):
        patch.setattr(jax.lax, "platform_dependent", as_on_a_tpu)
        got = run()
    h.assert_close(got, expected)


@pytest.mark.thorough
def test_a_jax_that_converts_bfloat16_tables_gets_one_warning(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # The compiler as users have it.
    script = """if True:
        import jax, optax, optaxx
        def step(w, g): return optax.apply_updates(w, g)
        for rows in (100_000, 200_000):
            w = jax.ShapeDtypeStruct((rows, 64), "bfloat16")
            g = optaxx.IndexedSlices([1], [[1.0] * 64], w.shape)
            program = jax.jit(step, donate_argnums=0).lower(w, g).compile()
        print(program.memory_analysis().temp_size_in_bytes > 1e6)
    """
    done = subprocess.run(
        [sys.executable, "-Walways", "-c", script], capture_output=True, text=True
    )
    converts = {"True": 1, "False": 0}[done.stdout.strip()]
    assert done.stderr.count("converts a whole bfloat16 array") == converts
