"""Refusing an optimizer whose parts are in one of the orders that `order_rules` bans."""

from optaxx._state import search
from optaxx._state.base import State
from optaxx._state.traits import Ban
from optaxx._types import T, Tree


def check_order(opt_state: T, *, using: tuple[type, ...] = ()) -> T:
    """Returns `opt_state`, or raises if any state in it has a neighbour that it bans.

    States of the types in `using` are about to be read, so their `bans_in_use` count too.
    """
    for found in search.find(opt_state, State):
        traits = found.state.traits()
        for ban in traits.bans + (traits.bans_in_use if isinstance(found.state, using) else ()):
            if any(search.traits_of(x).does & ban.unless_around for x in found.around()):
                continue
            for other in _neighbours(found, ban):
                if ban.what is None or search.traits_of(other).does & ban.what:
                    raise ValueError(ban.message.format(type(other).__name__))
    return opt_state


def _neighbours(found: search.Found[State], ban: Ban) -> list[Tree]:
    if ban.where == "around":
        return found.around()
    sides = {"inside": list(found.state), "before": found.before(), "after": found.after()}
    near = sides[ban.where]
    return near if ban.what is None else [x for part in near for x, _ in search.walk(part)]
