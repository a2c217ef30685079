"""The steps that a deferred optimizer still owes its rows, across a change of the optimizer.

They are in the ring, which a group's tables share. So they go along wherever a table keeps its
ring, or gets an equal one. Otherwise only the old optimizer can pay them, since an import cannot
change the weights.
"""

import math
from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np

from optaxx._sparse.deferred import backlog
from optaxx._state.classes.sparse import Settled
from optaxx._trees import paths
from optaxx.interop import _names
from optaxx.interop._layouts import Arrays
from optaxx.interop._names import StateName
from optaxx.interop._saved import Export

UNSTAMPED = -1
"""The `since` of a new row, until the state's step is known."""


def restamp(
    out: Arrays,
    owner: StateName,
    rate_count: str,
    predecessor: StateName | None,
    holders: Mapping[str, StateName],
    export: Export,
) -> set[str]:
    """Marks as current each row of `owner`, in `out`, that its ring knows nothing of.

    It has its ring from `predecessor`, and each weight's arrays from one of `holders`.
    `rate_count` is the name of its step. Returns the tables that keep what they are owed.
    """
    if predecessor is not None:
        out[rate_count] = np.full_like(out[rate_count], export.rate_count(predecessor))
    count = out[rate_count]
    if predecessor is None:
        out[owner.name("settled_at")] = np.asarray(Settled.at(jnp.asarray(count)).stored)

    carried = set()
    for name, since in out.items():
        state, field, path = _names.parse(name)
        if state != owner or field != "since" or not since.ndim:
            continue
        holder = holders.get(path)
        if predecessor and holder and _can_carry(export, holder, predecessor, path, out, owner):
            carried.add(path)
            out[name] = np.where(since == UNSTAMPED, count, since)
        else:
            out[name] = np.full_like(since, count)
    return carried


def require_carried(export: Export, carried: set[str], weights: Collection[str]) -> None:
    """Raises for a table that was behind, is still in the model, and was not carried."""
    behind = set().union(*export.behind.values()) - carried
    if lost := sorted(behind.intersection(weights or behind)):
        raise ValueError(
            f"The saved weights of {paths.preview(lost)} are behind: a deferred optimizer still "
            "owed them steps, which the new state cannot hold. Import into the old optimizer, call "
            "catch_up(params, opt_state), and save both again."
        )


def _can_carry(
    export: Export, holder: StateName, ring: StateName, path: str, out: Arrays, owner: StateName
) -> bool:
    """Whether a table's stamps mean the same in the ring of its new state."""
    slot = "mu" if owner.name("mu", path) in out else "trace"
    old_shape = np.shape(export.arrays[holder.name(slot, path)])
    new_shape = out[owner.name(slot, path)].shape
    old_stamps = export.arrays[holder.name("since", path)]
    if old_stamps.ndim != out[owner.name("since", path)].ndim:
        return False
    # New columns were owed nothing. In a stack, a row's turn goes by the size of the tables too.
    if old_shape[1:] != new_shape[1:]:
        return False
    # In format version 1, its turn also goes by the number of rows. See `backlog.due`.
    settled = export.settled(holder)
    goes_by_size = settled is None or not settled.has_turns_by_id()
    shares = {math.ceil(shape[0] / backlog.RING) for shape in (old_shape, new_shape)}
    if goes_by_size and len(shares) > 1:
        return False
    same_step = export.rate_count(holder) == export.rate_count(ring)
    return same_step and export.agree(holder, ring, ("ring", "eps", "settled_at"))
