"""The driver of every element-wise rule.

A rule gives its slots and its formula, for one dense leaf in float32 or wider. The driver does
the rest: trees, sparse gradients, skipped steps, and the format in which the slots are stored.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optaxx._foundations import storage, window
from optaxx._foundations.dtypes import widen
from optaxx._foundations.leaves import Leaves, per_weight
from optaxx._foundations.slices import Leaf, dense, is_sparse, map_values
from optaxx._foundations.transform import Transformation, transformation
from optaxx._foundations.types import Tree
from optaxx._foundations.verdict import Verdict
from optaxx._foundations.window import Window


class Slot(NamedTuple):
    """One array of state for each weight. It starts at zero."""

    advance: Callable[[jax.Array, jax.Array], jax.Array]  # From the old value and the gradient.
    real: bool = False  # Whether it is real for a complex weight.
    linear: bool = False  # Whether `advance` is. Then a sparse gradient is added by its rows.


class Step(NamedTuple):
    """What a formula sees of one leaf. The slots' values are in the rule's order."""

    gradient: jax.Array
    old: tuple[jax.Array, ...]
    new: tuple[jax.Array, ...]
    addend: Leaf  # The gradient, still sparse if it came so, which is cheaper to add.


Formula = Callable[[Step], jax.Array]


class _Counted(Protocol):
    @property
    def count(self) -> jax.Array: ...


S = TypeVar("S", bound=_Counted)


def elementwise(
    make_state: Callable[..., S],
    slots: Mapping[str, Slot],
    formula_at: Callable[[jax.Array], Formula],
    state_dtype: DTypeLike | None,
) -> Transformation:
    """A transformation from a rule.

    Args:
        make_state: Takes `count` and each slot as keywords, as a state's type does.
        slots: The slots, by the name of their field.
        formula_at: Gives the formula of the direction for step `t`, which starts at 1. What
            depends on `t` alone is then computed once, and not for each leaf.
        state_dtype: The user's argument.
    """
    fresh = storage.requested(state_dtype)

    def init(params: Tree) -> S:
        def zeros(slot: Slot) -> Tree:
            return per_weight(
                lambda w: fresh.zeros(w).real if slot.real else fresh.zeros(w), params
            )

        trees = {name: zeros(slot) for name, slot in slots.items()}
        return make_state(count=jnp.zeros((), jnp.int32), **trees)

    def update(updates: Tree, state: S, params: Tree = None, **extra: object) -> tuple[Tree, S]:
        grads, verdict = Leaves(updates, params), Verdict.of(state)
        count = optax.safe_increment(state.count)
        formula = formula_at(count.astype(float))
        stored = {name: grads.of(getattr(state, name)) for name in slots}
        homes = {name: grads.objects(window.offered(state, name)) for name in slots}

        out = []
        for i, g in enumerate(grads):
            gradient = dense(g, next(iter(stored.values()))[i])
            old, new = [], []
            for k, (name, slot) in enumerate(slots.items()):
                before, home = stored[name][i], homes[name][i]
                stream = len(slots) * i + k
                after = _advance(slot, before, g, gradient, verdict, count, stream)
                if isinstance(home, Window):
                    home = home.write(after)
                    after = home.read_back(after)
                stored[name][i], homes[name][i] = after, home if isinstance(home, Window) else after
                old.append(_value(slot, before, gradient))
                # From what is stored, so that XLA can update the state in place.
                new.append(_value(slot, after, gradient))
            out.append(formula(Step(gradient, tuple(old), tuple(new), map_values(widen, g))))

        def trees(leaves: Mapping[str, list[jax.Array] | list[object]]) -> dict[str, Tree]:
            return {name: grads.replace(leaves[name], getattr(state, name)) for name in slots}

        new_state = verdict.vouch(make_state(count=count, **trees(stored)), *slots)
        return grads.replace(out), window.report(new_state, state, trees(homes))

    return transformation(init, update)


def _advance(
    slot: Slot,
    stored: jax.Array,
    g: Leaf,
    dense_g: jax.Array,
    verdict: Verdict,
    count: jax.Array,
    stream: int,
) -> jax.Array:
    """The next value of one slot of one leaf, as it is stored."""
    kept_as = storage.of(stored.dtype)
    old = kept_as.decode(stored)
    if slot.linear and kept_as.exact and is_sparse(g):
        # Skipping ahead of the scatter leaves it free to work in place.
        zero = jnp.zeros((), old.dtype)
        rows = map_values(lambda x: verdict.keep(slot.advance(zero, x), 0), g)
        return rows + verdict.keep(slot.advance(old, zero), old)
    return verdict.keep(kept_as.encode(slot.advance(old, dense_g), count, stream), stored)


def _value(slot: Slot, stored: jax.Array, gradient: jax.Array) -> jax.Array:
    value = storage.of(stored.dtype).decode(stored)
    return value if slot.real else value.astype(jnp.promote_types(value.dtype, gradient.dtype))
