import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h
from tests.table import taking_dense

THEIRS = {"initial_accumulator_value": 0.0, "eps": 0.1, "eps_placement": "denominator"}


def test_equals_optax_and_stays_sparse():
    tx, grads = ox.adagrad(0.1, eps=0.01), h.sparse_gradients(6)
    expected, _ = h.run(optax.adagrad(0.1, eps=0.01), h.tree(), h.densify(grads))
    h.assert_close(h.run(tx, h.tree(), grads)[0], expected)
    assert h.is_sparse(tx.update(grads[0], tx.init(h.tree()), h.tree())[0]["table"])


def test_row_wise_equals_numpy():
    shapes = {"scalar": (), "vector": (3,), "matrix": (3, 3), "cube": (2, 3, 4)}
    params, *grads = (h.tree(seed, shapes=shapes) for seed in range(5))
    end, state = h.run(ox.adagrad(0.5, 0.2, 0.1, row_wise=True), params, grads)
    for name, w in params.items():
        w, total, row = np.asarray(w, float), 0.2, tuple(range(1, w.ndim))
        for g in (np.asarray(g[name], float) for g in grads):
            total = total + (g**2).mean(row, keepdims=True)
            w = w - 0.5 * g / np.sqrt(total + 0.1)
        h.assert_close(end[name], w)
        assert optax.tree.get(state, "sum_of_squares")[name].shape == w.shape[:1]


def test_equals_pytorch_and_hands_over():
    torch = pytest.importorskip("torch")
    params, grads, tx = h.tree(), h.gradients(5), ox.adagrad(0.1, **THEIRS)
    weights = {k: torch.tensor(np.asarray(x), requires_grad=True) for k, x in params.items()}
    theirs = torch.optim.Adagrad(weights.items(), 0.1, eps=0.1)
    for g in grads:
        for name, w in weights.items():
            w.grad = torch.tensor(np.asarray(g[name]))
        theirs.step()
    end, state = h.run(tx, params, grads)
    h.assert_close(end, {k: w.detach().numpy() for k, w in weights.items()})
    h.assert_close(
        ox.interop.import_state(theirs.state_dict(), tx.init(params), params, "torch"), state
    )
    with pytest.raises(ValueError, match="no row-wise adagrad, which 'kernel'"):
        ox.interop.export_state(ox.adagrad(0.1, row_wise=True).init(params), params, "paddle")


@pytest.mark.filterwarnings("ignore:::fbgemm_gpu", "ignore:::torch")  # Theirs, on import.
@pytest.mark.parametrize(("bag", "full"), [(1, 1.0), (5, 0.6)])
def test_equals_fbgemm(bag, full):
    pytest.importorskip("fbgemm_gpu")
    from benchmarks import pytorch, tables

    ours, batches = tables.problem([3, 50, 40_000], 32, bag, full)
    theirs = pytorch.fbgemm_tables(ours, tables.RATE, tables.EPS)
    start, state, step = ours, tables.ADAGRAD.init(ours), jax.jit(tables.train_step(tables.ADAGRAD))
    for ids in batches:
        ours, state, _ = step(ours, state, ids)
        (theirs(*pytorch.without_padding(ids)).square().sum() / 2).backward()
    h.assert_close(ours, [w.numpy() for w in theirs.split_embedding_weights()])
    sums = [x.numpy() for (x,) in theirs.split_optimizer_states()]
    h.assert_close(optax.tree.get(state, "sum_of_squares"), sums)
    assert all(abs(a - b).max() > 0.01 for a, b in zip(ours, start, strict=True))


@pytest.mark.parametrize("decay", ["l2_decay", "weight_decay"])
def test_under_lazy_its_decay_follows_fbgemms_formulas(decay):
    """Those of its GPU kernels. On a CPU, FBGEMM 1.8 ignores the decay."""
    rule = ox.adagrad(0.1, 0.0, 1e-8, eps_placement="denominator", row_wise=True, **{decay: 0.2})
    start, grads = h.tree()["table"], [g["table"] for g in h.sparse_gradients(5)]
    w, sums = np.array(start, float), np.zeros((16, 1))
    for g in grads:
        rows = np.setdiff1d(g.indices, 16)
        dense = np.asarray(h.densify(g))[rows]
        sums[rows] += np.mean(
            (dense + 0.2 * w[rows] * (decay == "l2_decay")) ** 2, 1, keepdims=True
        )
        rate = 0.1 / (np.sqrt(sums[rows]) + 1e-8)
        w[rows] = (1 - 0.2 * (rate if decay == "l2_decay" else 0.1)) * w[rows] - rate * dense
    h.assert_close(h.run(ox.lazy(rule), start, grads)[0], w)


def bag_run(tx, rows, batches, weights=None, *, sparse, dtype=jnp.float32):
    def step(table, state, batch):
        ids, factor = batch

        def loss(table):
            return jnp.sin(ox.embedding_bag(table, ids, weights).astype(float)).sum() * factor

        grad = ox.sparse_value_and_grad(loss, True) if sparse else jax.value_and_grad(loss)
        table, state = ox.catch_up(table, state, grad(table)[1])
        return h.stepper(taking_dense(tx))(table, state, grad(table)[1])

    carry = (table := h.tree(0, dtype, {"t": rows})["t"]), tx.init(table)
    step = jax.jit(step)
    for batch in batches:
        carry = step(*carry, batch)
    return carry


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("row_wise", [False, True])
def test_bags_that_fill_several_blocks_give_the_dense_result(row_wise, weighted):
    rng, tx = np.random.default_rng(0), ox.adagrad(0.1, row_wise=row_wise)
    batches = [(rng.integers(-300, 2000, (1200, 3)), 1.0) for _ in range(2)]
    weights = rng.normal(size=(1200, 3)) if weighted else None
    runs = (bag_run(tx, (4000, 16), batches, weights, sparse=s) for s in (True, False))
    h.assert_close(*runs, 1e-5, 1e-5)


@pytest.mark.parametrize(
    "tx",
    [
        ox.adagrad(0.1, row_wise=True),
        optax.chain(ox.clip_by_global_norm(1.0), ox.adagrad(0.1, row_wise=True)),
        ox.lazy(ox.adagrad(0.1, row_wise=True)),
        ox.sgd(0.1, 0.9, nesterov=True),
        ox.deferred_momentum(0.1, 0.0),
    ],
)
def test_bags_in_other_chains_and_on_a_skipped_step(tx):
    rng = np.random.default_rng(0)
    batches = [(rng.integers(-2, 30, (6, 3)), factor) for factor in (1.0, np.nan, 1.0)]
    weights = rng.normal(size=(6, 3))
    end, _ = bag_run(ox.skip_nonfinite(tx), (30, 4), batches, weights, sparse=True)
    h.assert_close(end, bag_run(tx, (30, 4), batches[::2], weights, sparse=False)[0])


@pytest.mark.parametrize("row_wise", [False, True])
def test_bfloat16_sums_are_rounded_alike_whether_the_gradient_is_sparse(row_wise):
    tx = ox.adagrad(0.1, row_wise=row_wise, state_dtype=jnp.bfloat16)
    grads = h.sparse_gradients(8)
    sparse, dense = (h.run(tx, h.tree(), g)[1] for g in (grads, h.densify(grads)))
    chex.assert_trees_all_equal(sparse, dense)


def test_complex_weights():
    w = jnp.array([[3 + 4j, 0]])
    tx = ox.scale_by_adagrad(0.0, row_wise=True)
    h.assert_close(abs(tx.update(w, tx.init(w))[0]), np.array([[2**0.5, 0]]))


def test_bags_whose_gradients_cancel_leave_their_shared_row_alone():
    tx, table = (
        ox.adagrad(0.1, 0.0, 1e-8, eps_placement="denominator", row_wise=True),
        h.tree()["table"],
    )

    @jax.jit
    def step(table, ids):
        def margin(table):
            liked, disliked = ox.embedding_bag(table, ids)
            return (liked - disliked).sum()

        return h.stepper(tx)(
            table, tx.init(table), ox.sparse_value_and_grad(margin, True)(table)[1]
        )

    end, _ = step(table, jnp.array([[3, 1], [3, 2]]))
    assert np.flatnonzero((end != table).any(1)).tolist() == [1, 2]


def test_element_wise_state_under_the_row_wise_rule_raises():
    with pytest.raises(ValueError, match=r"'kernel'.*not one number for each row"):
        ox.adagrad(0.1, row_wise=True).update(h.tree(), ox.adagrad(0.1).init(h.tree()))


def test_the_state_of_a_stack_raises_under_a_rule_that_knows_of_no_stack():
    params = {"tables": jnp.ones((2, 5, 4))}
    state = ox.adagrad(0.1, row_wise=True, stacked="tables").init(params)
    with pytest.raises(ValueError, match=r"'tables'.*not one number for each row"):
        ox.adagrad(0.1, row_wise=True).update(params, state)


def test_a_step_on_bags_has_the_dense_steps_derivative():
    tx, rng = ox.adagrad(0.1, row_wise=True), np.random.default_rng(0)
    ids, weights = rng.integers(-2, 30, (6, 3)), rng.normal(size=(6, 3))

    def end(factor, sparse):
        return bag_run(tx, (30, 4), [(ids, factor)], weights, sparse=sparse)[0].sum()

    h.assert_close(jax.grad(end)(1.0, True), jax.grad(end)(1.0, False), 1e-4)


@pytest.mark.parametrize("tx", [ox.adagrad(0.1, row_wise=True), ox.lazy(ox.adam(0.1))])
def test_a_mesh_of_one_device_changes_nothing(tx):
    def run(table):
        def step(table, state):
            loss = lambda t: jnp.sin(ox.embedding_bag(t, np.array([[3, 7], [7, -1]]))).sum()  # noqa: E731
            return h.stepper(tx)(table, state, ox.sparse_value_and_grad(loss, True)(table)[1])

        return jax.jit(step)(table, tx.init(table))[0]

    table = h.tree()["table"]
    with jax.set_mesh(jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Explicit,))):
        on_mesh = run(jax.device_put(table, jax.P("rows")))
    h.assert_close(on_mesh, run(table))
