"""No cost of a sparse train step grows with the table."""

import jax
import jax.numpy as jnp
import pytest

import optaxx as ox
from tests import helpers as h
from tests.table import TABLE

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(
        jax.default_backend() != "cpu" or jax.device_count() > 1, reason="needs a lone CPU device"
    ),
]
ROWS, WIDTH, IDS = 1_000_000, 8, 64


def scratch_a_row(tx, loss, dtype=jnp.float32):
    """In bytes, for a whole train step that returns its loss and an auxiliary output."""

    def step(params, state, ids):
        def scaled(params):
            value, aux = loss(params, ids)
            return ox.scale_loss(value, state), aux

        params, state = ox.catch_up(params, state, {"table": ids})
        out, grads = ox.sparse_value_and_grad(scaled, "table", has_aux=True)(params)
        return *h.stepper(tx)(params, state, grads), out

    shapes = {"table": (ROWS, WIDTH), "other_table": (ROWS, WIDTH), "kernel": (WIDTH, 4)}
    params = {k: jax.ShapeDtypeStruct(shape, dtype) for k, shape in shapes.items()}
    program = h.compiled(step, params, jax.eval_shape(tx.init, params), jnp.arange(IDS))
    return h.temporaries(program) / ROWS


def linear(p, ids):
    """The second table has no gradient, so its step lists a single id, which is padding."""
    rows = p["table"][ids]
    return (rows @ p["kernel"]).sum(), (rows, p["other_table"][ids])


def bags(p, ids, bag):
    return ox.embedding_bag(p["table"], ids.reshape(-1, bag))


def in_scan(p, ids):
    return jax.lax.scan(lambda x, i: (x + p["table"][i].sum(), None), 0.0, ids.reshape(8, 8))[0], ()


LOSSES = {
    "linear": linear,
    "two towers": lambda p, ids: ((p["table"][ids] * p["other_table"][ids]).sum(), ()),
    "only in aux": lambda p, ids: (jnp.tanh(p["table"][ids]).sum(), p["other_table"][ids + 1]),
    "no gradient": lambda p, ids: (jax.lax.stop_gradient(p["table"][ids]).sum(), ()),
    "one row": lambda p, ids: (p["table"][ids[0]].sum(), ()),
    "first rows": lambda p, ids: (jnp.tanh(p["table"][:4]).sum(), ()),
    "cast": lambda p, ids: (p["table"].astype(jnp.bfloat16)[ids].sum(), ()),
    "scaled": lambda p, ids: ((2 * p["table"])[ids].sum(), ()),
    "short bags": lambda p, ids: (bags(p, ids, 4).sum(), ()),
    "long bags": lambda p, ids: (bags(p, ids, 32).sum(), ()),
    "checkpoint": jax.checkpoint(linear),
    "scan": in_scan,
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.core
def test_a_lookup_that_the_gradient_does_not_need_copies_no_table(name):
    assert scratch_a_row(ox.sgd(0.1), LOSSES[name]) < 0.5


def test_a_batch_of_one_id_copies_no_table():
    tx = ox.skip_nonfinite(ox.lazy(ox.adam()))
    assert scratch_a_row(tx, lambda p, ids: (jnp.tanh(p["table"][ids[:1]]).sum(), ())) < 0.5


# These move, or read, every row on every step. Under `lazy` they must not.
WHOLE = """adam adamw adam_bfloat16 adam_int8 adamax radam lamb sgd momentum sparse_momentum popart
track_leaf_norms train_only dynamic_loss_scale param_groups replicated skip_nonfinite
skip_spikes compact_state""".split()  # noqa: SIM905
NEVER_SPARSE = (
    "accumulate",
    "lookahead",
    "deberta",
    "prune",
)  # They visit every row, and `lazy` says so.


@pytest.mark.parametrize("name", TABLE)
@pytest.mark.slow
def test_every_transformation(name, request):
    if "bfloat16" in name:
        h.need_bfloat16_rows_in_place(request)
    tx = TABLE[name].make(TABLE[name].rate)
    if name == "per_layer":
        tx = ox.per_layer(ox.lamb(), "kernel", rest=ox.lazy(ox.lamb()))
    if name == "muon":
        with pytest.raises(ValueError, match="mixes a table's rows"):
            scratch_a_row(ox.lazy(tx), linear)
        return
    if name in NEVER_SPARSE:
        with pytest.raises(ValueError, match="needs every row"):
            ox.lazy(tx).init(h.tree())
        return
    assert scratch_a_row(ox.lazy(tx) if name in WHOLE else tx, linear, TABLE[name].dtype) < 0.5
