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
from optaxx.interop._report import Report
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
    report: Report,
) -> set[str]:
    """Marks as current every row in `out` that its ring knows nothing of.

    Args:
        out: The new arrays, which are changed.
        owner: A deferred optimizer's state among them.
        rate_count: The name of its step count.
        predecessor: The saved state that it has its ring from.
        holders: The saved state that each of its weights has its arrays from.
        export: What was saved.
        report: For warnings.

    Returns:
        The tables that keep what they are owed.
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
        if not (predecessor and holder and _can_carry(export, holder, predecessor, path, since)):
            out[name] = np.full_like(since, count)
            continue
        carried.add(path)
        out[name] = np.where(since == UNSTAMPED, count, since)
        if path in export.behind[holder] and _is_wider(out, owner, export, holder, path):
            report.say(
                f"Some rows of {path!r} are behind, and their new columns will get the weight "
                "decay of the steps that they missed. To avoid that, call catch_up before you "
                "add columns."
            )
    return carried


def report_lost(
    export: Export, carried: set[str], weights: Collection[str], report: Report
) -> None:
    """Warns of the tables that were behind, are still in the model, and were not carried."""
    behind = set().union(*export.behind.values()) - carried
    lost = sorted(behind.intersection(weights or behind))
    if lost:
        report.say(
            f"The saved weights of {paths.preview(lost)} are behind: a deferred optimizer still "
            "owed them steps, which the new state cannot hold. To keep those, import into the old "
            "optimizer, call catch_up(params, opt_state), and save both again."
        )


def _can_carry(
    export: Export, holder: StateName, predecessor: StateName, path: str, since: np.ndarray
) -> bool:
    """Whether a table's stamps mean the same in the ring of its new state."""
    # A row's turn goes by its id, which in a stack depends on the size of the tables before it.
    old_shape = np.asarray(export.get(holder, "since", path)).shape
    if old_shape[1:] != since.shape[1:]:
        return False
    # In format version 1, it also depends on the table's size. See `backlog.due`.
    settled = export.settled(holder)
    goes_by_size = settled is None or not settled.has_turns_by_id()
    old_share = math.ceil(old_shape[0] / backlog.RING)
    if goes_by_size and old_share != math.ceil(len(since) / backlog.RING):
        return False
    same_step = export.rate_count(holder) == export.rate_count(predecessor)
    return same_step and export.agree(holder, predecessor, ("ring", "eps", "settled_at"))


def _is_wider(out: Arrays, owner: StateName, export: Export, holder: StateName, path: str) -> bool:
    for slot in "mu", "trace":
        new = out.get(owner.name(slot, path))
        old = export.get(holder, slot, path)
        if new is not None and old is not None and new.shape[1:] > old.shape[1:]:
            return True
    return False
