"""Finding and setting the moments and step counts in any chain, ours or stock optax's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from optaxx._foundations import checks, nesting, paths, states
from optaxx.interop._arrays import placed_like
from optaxx.interop._conventions import MOMENTS

_RULES = {
    states.AdamState: "adam",
    states.AdamaxState: "adamax",
    states.RAdamState: "radam",
    states.MomentumState: "momentum",
    states.DeferredState: "momentum",
    optax.ScaleByAdamState: None,  # Also Adamax's and RAdam's.
    optax.TraceState: "momentum",
}


class Moments(NamedTuple):
    """What a rule keeps for one parameter."""

    rule: str
    arrays: dict[str, Any]  # By slot.
    count: Any
    betas: Any


def find(opt_state: Any, rule: str | None, betas: Any) -> dict[str, Moments]:
    """The moments of each parameter that has any, by path."""
    stock = checks.choice("rule", rule or "adam", ("adam", "adamax", "radam"))
    out = {}
    for state, _ in nesting.find(opt_state, tuple(_RULES)):
        trees = {slot: paths.named(getattr(state, slot)) for slot in _slots(state)}
        own = np.asarray(state.betas).tolist() if "betas" in state._fields else betas
        for path in next(iter(trees.values())):
            if path in out:
                raise ValueError(f"Two rules keep moments for {path!r}; the other side has one.")
            arrays = {slot: tree[path] for slot, tree in trees.items()}
            out[path] = Moments(
                _RULES[type(state)] or stock, arrays, state._asdict().get("count"), own
            )
    if not out:
        raise ValueError("opt_state has no state of momentum, Adam, Adamax, RAdam or LAMB.")
    return out


def require_settled(opt_state: Any) -> None:
    """Raises if the state holds work that another framework has no place for."""
    for state, _ in nesting.find(opt_state, states.DeferredState):
        if state.settled_at != state.rate_state.count:
            raise ValueError("Some rows are behind: call catch_up(params, opt_state) first.")
    for state, _ in nesting.find(opt_state, optax.MultiStepsState):
        if state.mini_step:
            raise ValueError("optax.MultiSteps is in mid-accumulation: export after an update.")


def replace(opt_state: Any, new: dict[str, dict[str, np.ndarray]]) -> Any:
    """`opt_state` with the moments `new[path][slot]`."""

    def fill(state: Any) -> Any:
        for slot in _slots(state):
            tree = getattr(state, slot)
            arrays = {k: placed_like(new[k][slot], x) for k, x in paths.named(tree).items()}
            state = state._replace(**{slot: paths.updated(tree, arrays)})
        return state

    return nesting.rewrite(opt_state, tuple(_RULES), fill)


def set_step(opt_state: Any, step: int) -> Any:
    """`opt_state` with every count of steps set."""

    def fill(*fields: str) -> Callable[[Any], Any]:
        def full(x: Any) -> jax.Array:
            return placed_like(np.full(x.shape, step), x)

        return lambda s: s._replace(**{f: jax.tree.map(full, getattr(s, f)) for f in fields})

    counted = (
        *states.COUNTS_STEPS,
        states.PruneState,
        optax.InjectStatefulHyperparamsState,
        type(optax.schedules.WrappedSchedule(abs).init()),  # Optax does not export it.
    )
    opt_state = nesting.rewrite(opt_state, counted, fill("count"))
    opt_state = nesting.rewrite(opt_state, optax.MultiStepsState, fill("gradient_step"))
    return nesting.rewrite(opt_state, states.DeferredState, fill("since", "settled_at"))


def _slots(state: Any) -> list[str]:
    return [slot for slot in MOMENTS if slot in state._fields]
