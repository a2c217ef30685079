import chex
import jax.numpy as jnp
import numpy as np
import optax

import optaxx as ox
from tests import helpers as h


def spikes(norms, **options):
    tx = ox.skip_spikes(ox.sgd(0.1), **options)
    steps = h.history(tx, jnp.zeros(1), [jnp.array([x], float) for x in norms])
    return [i for i, (_, state) in enumerate(steps) if ox.metrics(state)["spike"]]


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
