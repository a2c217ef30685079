"""An "optaxx" export, searched for what a changed optimizer needs.

A group's label is only its position, which changes when a group is added. So groups are recognised
by the weights in them. Say a run had two groups, and `c` is now moved from one to the other:

    saved    defaults/Adam: a, b, c      group0/Adam: d, e
    new      defaults/Adam: a, b         group0/Adam: c, d, e

The new `group0/Adam` has most weights in common with the saved one. So that is its `predecessor`,
and gives it the step count. The moments of `c` come from their `holder`, the saved `defaults/Adam`.
"""

from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np

from optaxx._state.classes import DEFERRED
from optaxx._state.classes.sparse import Settled
from optaxx.interop import _fitting, _names
from optaxx.interop._arrays import whole_number, with_axes_of
from optaxx.interop._layouts import Arrays
from optaxx.interop._names import Index, StateName, ValueNames

_DEFERRED = [kind.__name__.removesuffix("State") for kind in DEFERRED]


class Export:
    """The arrays of an export, and the way from a state of the new optimizer to a saved one.

    Attributes:
        arrays: What was saved, by name.
        index: Those names, by state, weight and field.
        behind: For each saved state, the tables to which it still owes deferred steps.
    """

    def __init__(self, arrays: Arrays, wanted: Index) -> None:
        self.arrays = arrays
        self.index = _names.index(arrays)
        self.behind = {state: self._tables_behind(state) for state in self.index}
        self._old_weights = _weights_by_scope(self.index)
        self._new_weights = _weights_by_scope(wanted)

    def is_of_another_model(self) -> bool:
        """Whether both optimizers have state for some weights, but for none in common."""
        old = set().union(*self._old_weights.values())
        new = set().union(*self._new_weights.values())
        return bool(old and new) and old.isdisjoint(new)

    def of_kind(self, state: StateName) -> list[StateName]:
        """Returns the saved states of the same class, in any group."""
        return [old for old in self.index if old.kind == state.kind]

    def predecessor(self, new: StateName) -> StateName | None:
        """Returns the saved state that a new one continues, and whose counts it takes."""
        candidates = self.of_kind(new)
        best = max(candidates, key=lambda old: self._kinship(old, new), default=None)
        if best is None or any(self._kinship(best, new)):
            return best

        # Nothing ties the two together. If both have weights, they are other groups. But plain SGD
        # has no state for any weight. Its count can then come from any group, if they all agree.
        if self._new_weights[new.scope] and self._old_weights[best.scope]:
            return None
        all_alike = all(self.agree(old, best, self._own_fields(old, best)) for old in candidates)
        return best if all_alike else None

    def holder(self, new: StateName, predecessor: StateName | None, path: str) -> StateName | None:
        """Returns the saved state of this kind that has a weight's arrays."""
        if predecessor is not None and path in self.index[predecessor]:
            return predecessor
        found = [old for old in self.of_kind(new) if path in self.index[old]]
        return found[0] if len(found) == 1 else None

    def names(self, state: StateName | None, field: str, path: str = "") -> ValueNames:
        """Returns the names under which a value was saved. There are none if it was not."""
        if state is None:
            return {}
        return self.index[state].get(path, {}).get(field, {})

    def get(self, state: StateName | None, field: str, path: str = "") -> np.ndarray | None:
        """Returns a value that was saved as one array, or else `None`."""
        name = self.names(state, field, path).get("")
        return None if name is None else self.arrays[name]

    def agree(self, a: StateName, b: StateName, fields: Collection[str]) -> bool:
        """Whether two saved states have the same values in these fields."""
        if a == b:
            return True
        for field in fields:
            first, second = (np.asarray(self.get(state, field)) for state in (a, b))
            if not np.array_equal(with_axes_of(first, second.shape), second):
                return False
        return True

    def rate_count(self, state: StateName) -> int:
        """Returns a deferred optimizer's step. It ends its chain, so its rate is the last there."""
        rates = []
        for other in self.index:
            if other.scope == state.scope and other.class_name == "LearningRate":
                rates.append(other)
        last = max(rates, key=lambda rate: rate.number, default=None)
        count = whole_number(self.get(last, "count"))
        if count is None:
            raise _fitting.damaged(f"{state.scope}LearningRate.count is missing or is no count")
        return count

    def settled(self, state: StateName) -> Settled | None:
        """Returns when all of a deferred optimizer's rows were last current, if that was saved."""
        stored = whole_number(self.get(state, "settled_at"))
        return None if stored is None else Settled(jnp.int32(stored))

    def _kinship(self, old: StateName, new: StateName) -> tuple[int, bool]:
        """Returns how many weights the two have in common, and whether they have the same name."""
        old_weights = self._old_weights[old.scope]
        new_weights = self._new_weights[new.scope]
        shared = old_weights & new_weights
        has_another_groups_label = new.scope and old_weights and new_weights and not shared
        return len(shared), old == new and not has_another_groups_label

    def _own_fields(self, a: StateName, b: StateName) -> set[str]:
        """Returns the fields of either state that belong to no weight."""
        return {*self.index[a].get("", ()), *self.index[b].get("", ())}

    def _tables_behind(self, state: StateName) -> set[str]:
        if state.class_name not in _DEFERRED:
            return set()
        count = self.rate_count(state)
        settled = self.settled(state)
        if settled is not None and settled.count() == count:
            return set()

        stamps = {path: np.asarray(self.get(state, "since", path)) for path in self.index[state]}
        return {path for path, x in stamps.items() if x.ndim and np.any(x != count)}


def _weights_by_scope(index: Index) -> Mapping[str, set[str]]:
    """Returns the weights that have state in each group, or in any group inside it."""
    found = {state.scope: set() for state in index}
    for state, by_path in index.items():
        if state.kind.startswith("Inject"):  # Its paths are those of settings.
            continue
        for scope, weights in found.items():
            if state.scope.startswith(scope):
                weights.update(by_path.keys() - {""})
    return found
