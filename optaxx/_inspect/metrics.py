"""Reading an optimizer's state."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxx._foundations import nesting, norms, states


def metrics(opt_state: optax.OptState) -> dict[str, jax.Array]:
    """The scalars worth logging, of those that the chain has. It works under `jit`.

    | Key | Meaning |
    |---|---|
    | `step` | Steps applied, so not skipped ones |
    | `learning_rate` | The rate of the last applied step, times `plateau_scale` |
    | `plateau_scale` | The scale of `scale_on_plateau` |
    | `sparsity` | The pruned share of the leaves that `prune` covers |
    | `grad_norm` | The last step's gradient norm, unscaled and before clipping |
    | `loss_scale` | The scale for the next step |
    | `skipped` | Whether the last step was skipped |
    | `skipped_steps` | How many have been |
    | `stuck_steps` | Overflows in a row at `min_scale`: the run has diverged |
    | `stale_rows` | Gradient rows so far that missed their `catch_up`; it should stay 0 |
    | `steps_behind` | Steps since a full `catch_up`; read the weights only at 0 |

    Where several links have one, the outermost or first gives it.

    Args:
        opt_state: The state of the whole optimizer.

    Examples:
        >>> print(*metrics(optaxx.skip_nonfinite(optaxx.adam()).init(jnp.ones(1))))
        grad_norm learning_rate skipped skipped_steps step
    """
    out: dict[str, jax.Array] = {}
    for found in nesting.find(opt_state, tuple):
        for key, value in _read(found.state):
            out.setdefault(key, value)
    if "plateau_scale" in out and "learning_rate" in out:
        out["learning_rate"] = out["learning_rate"] * out["plateau_scale"]
    prunes = nesting.find(opt_state, states.PruneState)
    if pruned := jax.tree.leaves([found.state.pruned for found in prunes]):
        count = sum(norms.over_shards(x.sum(dtype=jnp.uint32).astype(jnp.float32)) for x in pruned)
        out["sparsity"] = jnp.asarray(count) / float(sum(map(norms.global_size, pruned)))
    return dict(sorted(out.items()))


def trust_ratios(opt_state: optax.OptState) -> dict[str, jax.Array]:
    """The trust ratio of each adapted leaf on the last step, by path.

    Args:
        opt_state: The state of a chain with `lamb` or `scale_by_trust_ratio` in it.

    Raises:
        ValueError: If it has neither.

    Examples:
        >>> tx, w = optaxx.lamb(), {"kernel": jnp.array([2.0])}
        >>> print(trust_ratios(tx.update(w, tx.init(w), w)[1])["kernel"].round(3))
        2.0
    """
    found = [f.state.trust_ratios for f in nesting.find(opt_state, states.TrustRatioState)]
    if not found:
        raise ValueError("opt_state has no lamb or scale_by_trust_ratio in it.")
    return {k: v for ratios in found if isinstance(ratios, dict) for k, v in ratios.items()}


def _read(state: Any) -> Iterator[tuple[str, Any]]:
    match state:
        case states.LossScaleState():
            yield "loss_scale", state.loss_scale
            yield "stuck_steps", state.stuck_steps
        case states.StaticScaleState():
            yield "loss_scale", state.loss_scale
        case states.SkipState():
            yield "skipped", state.skipped
            yield "skipped_steps", state.skipped_steps
            yield "grad_norm", state.grad_norm
        case states.ClipState():
            yield "grad_norm", state.grad_norm
        case states.LearningRateState():
            yield "step", state.count
            yield "learning_rate", state.last_rate
        case states.PlateauState():
            yield "plateau_scale", state.scale
        case states.DeferredState():
            yield "stale_rows", state.stale_rows
            yield "steps_behind", state.rate_state.count - state.settled_at
        case optax.MultiStepsState():
            yield "step", state.gradient_step
        case optax.InjectStatefulHyperparamsState():
            ours = nesting.find(state.inner_state, states.LearningRateState)
            if "learning_rate" in state.hyperparams and not ours:
                yield "learning_rate", state.hyperparams["learning_rate"]
        case _ if isinstance(state, states.COUNTS_STEPS):
            yield "step", state.count
