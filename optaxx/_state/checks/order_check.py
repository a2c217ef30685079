"""Refusing an optimizer whose parts are in one of the orders that `order_rules` bans."""

from optaxx._dtypes import has_half, is_float, is_half
from optaxx._state import search
from optaxx._state.base import State, is_ours
from optaxx._state.checks.link_order import spoilt_rounding
from optaxx._state.classes import LearningRateState, MasterState, RoundingState
from optaxx._state.traits import Ban, Does
from optaxx._trees import paths
from optaxx._types import T, Tree


def check_order(opt_state: T, *, using: tuple[type, ...] = ()) -> T:
    """Returns `opt_state`, or raises if any state in it has a neighbour that it bans.

    States of the types in `using` are about to be read, so their `bans_in_use` count too.
    """
    for found in search.find(opt_state, State):
        traits = found.state.traits()
        bans = traits.bans
        if isinstance(found.state, using):
            bans += traits.bans_in_use
        for ban in bans:
            _enforce(ban, found)
    return opt_state


def check_rounding(opt_state: T, params: Tree) -> T:
    """Returns `opt_state`, or raises if a stock link would spoil the rounding of our rate."""
    if not has_half(params):
        return opt_state
    weights = {name: x for name, x in paths.named(params).items() if is_float(x)}
    half = [name for name, x in weights.items() if is_half(x)]

    for rate in search.find(opt_state, LearningRateState):
        sees_wide_weights = any(isinstance(x, MasterState | RoundingState) for x in rate.around())
        may_have_none = rate.is_inside(Does.COVERS_SOME) and len(half) < len(weights)
        if sees_wide_weights or may_have_none or search.find(rate.later(), LearningRateState):
            continue
        for later in search.find(tuple(rate.later())):
            does = search.traits_of(later.state).does
            changes = does & (Does.CHANGES_UPDATES | Does.KEEPS_GRADIENTS)
            passes_or_withholds = does & (Does.GATES | Does.PERIODIC)
            is_stock = not is_ours(later.state) and not later.is_inside(Does.COVERS_SOME)
            if changes and is_stock and not passes_or_withholds:
                raise spoilt_rounding(type(later.state).__name__, half[0])
    return opt_state


def _enforce(ban: Ban, found: search.Found[State]) -> None:
    if found.is_inside(ban.unless_around):
        return
    for other in _neighbours(found, ban):
        if ban.what is None or search.traits_of(other).does & ban.what:
            raise ValueError(ban.message.format(type(other).__name__))


def _neighbours(found: search.Found[State], ban: Ban) -> list[Tree]:
    """Returns the states that a ban is about."""
    if ban.where == "around":
        return found.around()
    if ban.where == "inside":
        nearest = list(found.state)
    elif ban.where == "before":
        nearest = found.earlier()
    else:
        nearest = found.later()
    if ban.what is None:
        return nearest

    nested = []
    for part in nearest:
        nested += [state for state, _ in search.walk(part)]
    return nested
