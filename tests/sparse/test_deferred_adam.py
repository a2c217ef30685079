"""Deferred Adam, against optax's dense AdamW."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h

ROWS, SIZES = 3000, np.logspace(0, -8, 9)  # A column for each size of gradient.


def wavy(count):
    return 1e-3 * (1.5 + jnp.sin(count / 100)) * jnp.minimum(count / 50, 1)


def train(tx, dtype, *, sparse):
    """5,000 steps on a table whose rows are seen from every step to once."""
    rng = np.random.default_rng(0)
    ids, values = rng.zipf(1.2, (5000, 8)) % ROWS, rng.normal(size=(5000, 8, 9)) * SIZES
    w = {"table": jnp.asarray(rng.normal(size=(ROWS, 9)) * 0.01, dtype)}

    def step(carry, batch):
        g = ox.IndexedSlices(*batch, (ROWS, 9))
        carry = ox.catch_up(*carry, {"table": batch[0]})
        return h.stepper(tx)(*carry, {"table": g if sparse else g.to_dense()}), None

    end = jax.lax.scan(step, (w, tx.init(w)), (ids, values.astype(dtype)))[0]
    return np.asarray(ox.catch_up(*end)[0]["table"] - w["table"])


@pytest.mark.parametrize(
    ("b1", "b2", "decay", "dtype", "most"),
    [
        (0.9, 0.999, 0.0, np.float64, 1e-4),
        (0.9, 0.999, 0.1, np.float32, 1e-4),
        (0.9, 0.95, 0.1, np.float64, 1e-3),
        (0.95, 0.95, 0.0, np.float64, 3e-2),
    ],
)
@pytest.mark.slow
def test_the_error_as_a_share_of_the_largest_movement(b1, b2, decay, dtype, most, x64):
    exact = train(optax.adamw(wavy, b1, b2, weight_decay=decay), np.float64, sparse=False)
    ours = train(ox.deferred_adam(wavy, b1, b2, weight_decay=decay), dtype, sparse=True)
    errors = abs(ours - exact).max(0) / abs(exact).max(0)
    print(errors)
    assert errors.max() < most


def adamw(**options):
    return optax.adamw(0.1, weight_decay=0.1, **options)


@pytest.mark.parametrize("decays", ["table", "kernel"])
def test_only_the_masked_leaves_decay(decays):
    tx, grads = ox.deferred_adam(0.1, weight_decay=0.1, mask=decays), h.sparse_gradients(9)
    stock = adamw(mask={name: name == decays for name in h.SHAPES})
    expected = h.run(stock, h.tree(), h.densify(grads))[0]
    h.assert_close(ox.catch_up(*h.run(tx, h.tree(), grads))[0], expected, 1e-5, 1e-5)


def test_composes_with_a_loss_scale_master_weights_a_clip_and_groups():
    def around(rule):
        groups = ox.param_groups(lambda: rule, [{"mask": "bias", "frozen": True}])
        inner = ox.master_weights(optax.chain(ox.clip_by_global_norm(0.1), groups))
        return ox.dynamic_loss_scale(inner, growth_interval=3)

    params, grads = h.tree(0, jnp.bfloat16), h.sparse_gradients(12)
    grads[5]["kernel"] *= jnp.inf
    ours = ox.catch_up(*h.run(around(ox.deferred_adam(0.1, weight_decay=0.1)), params, grads))
    expected = h.run(around(adamw()), params, h.densify(grads))
    h.assert_close(ox.get_master_weights(*ours), ox.get_master_weights(*expected), 1e-4, 1e-4)
    assert ox.metrics(ours[1])["skipped_steps"] == 1


def test_a_run_moves_in_from_pytorchs_dense_adamw_and_back():
    torch = pytest.importorskip("torch")
    grads, tx = h.sparse_gradients(9), ox.deferred_adam(0.1, weight_decay=0.1)
    theirs = {k: torch.tensor(np.array(x), requires_grad=True) for k, x in h.tree().items()}
    dense = torch.optim.AdamW(theirs.items(), 0.1, weight_decay=0.1)

    def their_steps(grads):
        for g in h.densify(grads):
            for k, w in theirs.items():
                w.grad = torch.tensor(np.array(g[k]))
            dense.step()
        return {k: jnp.array(w.detach().numpy()) for k, w in theirs.items()}

    params, used = their_steps(grads[:3]), h.run(tx, h.tree(), grads)[1]
    state = ox.interop.import_state(dense.state_dict(), used, params, "torch")
    params, state = h.run(tx, params, grads[3:], state)
    with pytest.raises(ValueError, match="Some rows are behind"):
        ox.interop.export_state(state, params, "torch")
    params, state = ox.catch_up(params, state)
    h.assert_close(params, their_steps(grads[3:]), 1e-5, 1e-5)
    saved = ox.interop.export_state(state, params, "torch")
    h.assert_close(saved["table.exp_avg"], dense.state[theirs["table"]]["exp_avg"].numpy())


def test_an_eps_of_zero_leaves_unseen_rows_alone():
    tx, w = ox.deferred_adam(0.1, eps=0), jnp.ones(4)
    end, _ = ox.catch_up(*h.run(tx, w, [ox.IndexedSlices([3], [1.0], (4,))] * 3))
    h.assert_close(end, np.array([1, 1, 1, 0.7]))


def test_misuse_raises():
    with pytest.raises(ValueError, match=r"b2 must be above b1\*\*2"):
        ox.deferred_adam(b1=0.9, b2=0.8)
    tx = optax.chain(ox.deferred_adam(), optax.scale(0.5))
    with pytest.raises(ValueError, match="updates of deferred_adam pass through a later"):
        ox.catch_up(h.tree(), tx.init(h.tree()))
