"""A rule reads a sparse gradient by a gather, which gives the dense result and is not stored."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx._state import gathered
from tests import helpers as h

RULES = {
    "momentum": ox.sparse_momentum(0.1),
    "nesterov": ox.sparse_momentum(0.1, nesterov=True),
    "nesterov and decay": ox.sparse_momentum(0.1, nesterov=True, l2_decay=0.01, l1_decay=0.01),
    "adamax": ox.adamax(0.1),
    "guarded": ox.skip_nonfinite(optax.chain(ox.clip_by_global_norm(1.0), ox.adamw(0.1))),
    "guarded momentum": ox.skip_nonfinite(ox.sparse_momentum(0.1, nesterov=True)),
    "adagrad and decay": ox.adagrad(0.1, l2_decay=0.01),
    "bfloat16 state": ox.adam(0.1, state_dtype=jnp.bfloat16),
}
IDS = np.array([[3, 1, 3], [-1, 7, 1]])
LOOKUPS = {  # The shape for some number of rows, and how the table is read.
    "rows": (lambda rows: (rows, 32), lambda table: table[abs(IDS)]),
    "bags": (lambda rows: (rows, 32), lambda table: ox.embedding_bag(table, IDS)),
    "columns": (lambda rows: (32, rows), lambda table: table[:, abs(IDS)]),
    "stack": (lambda rows: (4, rows // 4, 32), lambda stack: stack[IDS % 4, abs(IDS)]),
}


def train_step(tx, look_up, *, sparse):
    def step(table, state, factor):
        def loss(table):
            return factor * jnp.sin(look_up(table)).sum()

        gradient = ox.sparse_value_and_grad(loss, True) if sparse else jax.value_and_grad(loss)
        grad = gradient(table)[1]
        assert not sparse or gathered.is_gathered(grad, table)
        return h.stepper(tx)(table, state, grad)

    return step


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("rule", [name for name in RULES if name != "bfloat16 state"])
def test_it_gives_the_steps_of_the_dense_gradient(rule, lookup):
    tx, (shape_for, look_up) = RULES[rule], LOOKUPS[lookup]
    factors = [1.0, np.nan if "guarded" in rule else 0.0, -2.0]
    ends = []
    for sparse in True, False:
        table = h.tree(shapes={"table": shape_for(64)})["table"]
        run = table, tx.init(table)
        step = jax.jit(train_step(tx, look_up, sparse=sparse))
        for factor in factors:
            run = step(*run, factor)
        ends.append(run[0])
    h.assert_close(*ends)


@pytest.mark.thorough
@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("rule", RULES)
def test_the_scratch_is_under_a_tenth_of_the_table(rule, lookup):
    tx, (shape_for, look_up) = RULES[rule], LOOKUPS[lookup]
    table = jax.ShapeDtypeStruct(shape_for(100_000), jnp.float32)
    step = train_step(tx, look_up, sparse=True)
    program = h.compiled(step, table, jax.eval_shape(tx.init, table), 1.0)
    assert h.temporaries(program) < 0.1 * 4 * table.size
