import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h


def spikes(norms, **options):
    tx = ox.skip_spikes(ox.sgd(0.1), **options)

    def step(state, norm):
        state = tx.update(norm, state)[1]
        return state, ox.metrics(state)["spike"]

    return np.flatnonzero(jax.lax.scan(step, tx.init(0.0), np.float32(norms))[1]).tolist()


def test_a_spike_leaves_no_trace_and_the_loss_scale_alone():
    inner = optax.chain(ox.clip_by_global_norm(1.0), ox.lazy(ox.adam(0.1)))
    tx = ox.dynamic_loss_scale(ox.skip_spikes(inner, history=10), init_scale=2)
    grads = h.sparse_gradients(4)
    scaled = [{k: x * 2 for k, x in g.items()} for g in grads]
    scaled.insert(3, {**scaled[0], "table": scaled[0]["table"] * 50})
    end, state = h.run(tx, h.tree(), scaled)
    h.assert_close(end, h.run(inner, h.tree(), grads)[0])
    seen = ox.metrics(state)
    assert [seen[k] for k in ("skipped_spikes", "skipped_steps", "loss_scale")] == [1, 0, 2]


def test_a_lasting_shift_is_taken_after_the_patience():
    assert spikes([1] * 10 + [100] * 10 + [1000], patience=3) == [10, 11, 12, 20]


def test_noise_a_slow_rise_and_the_first_steps_are_no_spikes():
    noise = np.random.default_rng(0).lognormal(0, 0.3, 200)
    assert not spikes([0, 0.01, 1, *(noise * 1.02 ** np.arange(200))])


def test_nan_is_skipped_and_not_learnt():
    tx, w = ox.skip_spikes(ox.adam(0.1), history=5), jnp.zeros(1)
    (w1, s1), (w2, s2) = h.history(tx, w, [w + 1, w + jnp.nan])
    chex.assert_trees_all_equal((w1, s1[1:]), (w2, s2[1:]))


@pytest.mark.parametrize("small", [0, 1e-6, 0.05])
@pytest.mark.parametrize(("large", "period"), [(3, 4), (1, 2), (1, 10), (1, 30), (2, 7)])
def test_a_lasting_pattern_is_learnt_and_a_true_spike_is_still_skipped(large, period, small):
    pattern = [1] * large + [small] * (period - large)
    norms = [small] * 20 + pattern * 100 + [100]
    *early, last = spikes(norms)
    assert last == len(norms) - 1
    assert max(early, default=0) < 20 + 25 * period


def test_rare_spikes_are_all_skipped():
    rare = np.random.default_rng(0).random(20_000) < 0.01
    rare[:10] = False
    assert spikes(np.where(rare, 30, 1)) == np.flatnonzero(rare).tolist()


def test_the_mean_follows_a_lasting_fall():
    assert spikes([100] * 60 + [1] * 400 + [20]) == [460]


def test_a_huge_finite_gradient_is_a_spike_however_long_it_lasts_and_an_infinite_one_is_not():
    assert spikes([1e25, 1, np.inf, *[1e25] * 5, 1]) == [0, 3, 4, 5, 6, 7]
