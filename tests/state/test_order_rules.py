"""Orders that would be silently wrong raise, however the chain is spelt."""

import dataclasses
from typing import NamedTuple

import jax
import optax
import pytest
from flax.training.train_state import TrainState

import optaxx as ox
from tests import helpers as h

pytestmark = pytest.mark.core

SCALED, SKIPPING = ox.dynamic_loss_scale(ox.adam()), ox.skip_nonfinite(ox.adam())
HALF = h.tree(0, "bfloat16")


def named_chain(*links):
    # Names that sort the other way round.
    return optax.named_chain(*zip("zyx", links, strict=False))


@pytest.fixture(params=[optax.chain, named_chain])
def chain(request):
    return request.param


class Wrapped(NamedTuple):
    inner: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Held:
    inner: object


def use(tx):
    state = tx.init(HALF)
    return ox.scale_loss(1.0, state), ox.catch_up(HALF, state), ox.apply_pruning(HALF, state)


@pytest.mark.parametrize(
    ("links", "message"),
    [
        ((optax.clip(1.0), SCALED), "would see scaled gradients"),
        ((optax.clip(1.0), ox.recipes.popart("sgd", loss_scaling=2)), "would see scaled"),
        ((SCALED, optax.scale(0.5)), "would act on skipped steps"),
        ((optax.scale_by_adam(), SKIPPING), "ScaleByAdamState gets the gradients before"),
        ((SKIPPING, optax.ema(0.9)), "EmaState follows the overflow check"),
        ((ox.deferred_momentum(0.1), optax.scale(0.5)), "deferred steps would bypass"),
        ((ox.scale_by_trust_ratio(), ox.deferred_momentum(0.1)), "stale rows"),
        ((ox.prune(ox.adam(), 50), optax.scale(0.5)), "prune is followed"),
        ((ox.master_weights(ox.adam()), ox.scale_on_plateau()), "Put it inside master_weights"),
        ((ox.lookahead(ox.adam()), optax.ema(0.9)), "Put it inside lookahead"),
    ],
)
def test_a_wrong_neighbour(chain, links, message):
    with pytest.raises(ValueError, match=message):
        use(chain(*links))


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.MultiSteps(SCALED, 2), "inside MultiSteps"),
        (optax.apply_if_finite(SCALED, 9), "inside ApplyIfFinite"),
        (optax.conditionally_mask(SCALED, lambda step: step > 0), "inside ConditionallyMask"),
        (optax.contrib.schedule_free(SCALED, 0.1), "ScheduleFreeState, which optaxx does not know"),
        (optax.masked(SCALED, {"bias": False, "kernel": True, "table": True}), "only some"),
        (ox.skip_nonfinite(SCALED), "another overflow check"),
        (ox.dynamic_loss_scale(SCALED), "another overflow check"),
        (optax.MultiSteps(SKIPPING, 2), "MultiStepsState gets the gradients before"),
    ],
)
def test_a_wrong_wrapper(tx, message):
    with pytest.raises(ValueError, match=message):
        use(tx)


@pytest.mark.parametrize(
    "hold", [Wrapped, Held, lambda s: {"inner": s, "count": 0}, lambda s: {"a": s, "b": s}]
)
def test_a_loss_scale_in_something_unknown(hold):
    with pytest.raises(ValueError, match="Put it outermost"):
        ox.scale_loss(1.0, hold(SCALED.init(HALF)))


def test_what_is_right_is_let_through(chain):
    for tx, scale in [
        (chain(SCALED), 2**14),
        (ox.master_weights(SCALED), 2**14),
        (ox.dynamic_loss_scale(ox.recipes.popart("sgd", loss_scaling=2)), 2**15),
        (optax.MultiSteps(ox.recipes.popart("sgd", loss_scaling=2), 2), 2),
        (ox.skip_nonfinite(optax.MultiSteps(SKIPPING, 2)), 1),
        (optax.MultiSteps(SKIPPING, 2, should_skip_update_fn=optax.skip_not_finite), 1),
        (chain(ox.clip_by_global_norm(1.0), SKIPPING, ox.scale_on_plateau()), 1),
        (chain(ox.master_weights(ox.adam()), optax.identity()), 1),
    ]:
        assert use(tx)[0] == scale
    whole = TrainState.create(apply_fn=None, params=HALF, tx=SCALED)
    assert ox.scale_loss(1.0, whole) == ox.scale_loss(1.0, {"optimizer": whole.opt_state}) == 2**14
