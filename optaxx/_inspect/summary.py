"""What an optimizer does to each parameter, as a table."""

import collections

import jax
import jax.numpy as jnp
import optax

from optaxx._dtypes import is_half, wide_dtype
from optaxx._state import classes, search
from optaxx._state.printing import Text, nbytes, size_in_words
from optaxx._state.row_axes import owners
from optaxx._state.wrapping import Inner, as_inner
from optaxx._storage import precise_weights
from optaxx._tables.indexed_slices import IndexedSlices, is_sparse
from optaxx._trees import flax_boxes, paths
from optaxx._trees.leaves import Leaves
from optaxx._trees.masks import Mask
from optaxx._types import Tree

_TRIAL_STEPS = 32


def summary(
    optimizer: optax.GradientTransformation | optax.MultiSteps,
    params: Tree,
    *,
    sparse: Mask = False,
) -> str:
    """A table of what decays, what is frozen, sparse or pruned, and the bytes of state.

    It works for any optimizer, by watching 32 steps on stand-in weights: a leaf decays if
    it moves with no gradient, and is frozen if it does not move with one. So it takes the
    memory of training, and an optimizer that waits longer than that looks frozen.

    A last line names any half-precision weights that are trained with neither `master_weights`
    nor `stochastic_rounding`.

    Args:
        optimizer: The whole optimizer.
        params: The parameters.
        sparse: A mask of the leaves whose gradients will be `IndexedSlices`.

    Returns:
        The table, as text.

    Examples:
        >>> params = {"bias": jnp.ones(8), "table": jnp.ones((1000, 8))}
        >>> tx = optaxx.lazy(optaxx.adam(weight_decay=0.1, mask="table"))
        >>> summary(tx, params, sparse="table")
        path   shape            update  decays  pruned  state
        bias   float32[8]       dense   no      -       64 B
        table  float32[1000,8]  sparse  yes     -       64.0 kB
        total                                           64.1 kB
    """
    tx, params = as_inner("optimizer", optimizer), flax_boxes.read_mutable(params)
    leaves, state = Leaves(params), tx.init(params)
    decays, trains = _moves(tx, leaves)
    grads = [
        IndexedSlices([0], jnp.zeros((1, *w.shape[1:])), w.shape) if chosen else w
        for w, chosen in zip(leaves, leaves.selected(sparse, "sparse"), strict=True)
    ]
    steps = jax.eval_shape(lambda: tx.update(leaves.replace(grads), state, params)[0])
    costs, pruned = _state_bytes(tx, state, leaves), {}
    for found in search.find(state, classes.PruneState):
        pruned.update(paths.named(found.state.pruned))

    rows = [("path", "shape", "update", "decays", "pruned", "state")]
    for i, (name, w, step) in enumerate(
        zip(leaves.names, leaves.arrays(), leaves.of(steps), strict=True)
    ):
        rows.append(
            (
                name,
                f"{jnp.result_type(w)}[{','.join(map(str, jnp.shape(w)))}]",
                ("sparse" if is_sparse(step) else "dense") if trains[i] else "frozen",
                "yes" if decays[i] else "no",
                f"{pruned[name].mean():.0%}" if name in pruned else "-",
                size_in_words(costs[i]),
            )
        )
    rows.append(("total", "", "", "", "", size_in_words(nbytes(state))))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    looked_after, trained = (
        precise_weights.keepers(state),
        zip(leaves.names, leaves, trains, strict=True),
    )
    if coarse := [k for k, w, moves in trained if moves and is_half(w) and k not in looked_after]:
        lines.append(
            "Small steps are rounded away from these half-precision weights: "
            f"{paths.preview(coarse)}. Use master_weights or stochastic_rounding."
        )
    return Text("\n".join(lines))


def _moves(optimizer: Inner, leaves: Leaves) -> list[jax.Array]:
    """Whether each leaf moves under gradients of 0, and under gradients of 1."""

    @jax.jit
    def trial(gradient: jax.Array) -> jax.Array:
        # Wide, so that the least step shows, and equal, so that none is pruned.
        ones = [jnp.ones_like(w, wide_dtype(w)) for w in leaves.arrays()]
        weights, grads = leaves.replace(ones), leaves.replace(gradient * x for x in ones)

        def step(state: Tree, _: None) -> tuple[Tree, jax.Array]:
            updates, state = optimizer.update(grads, state, weights)
            return state, jnp.array([x.any() for x in leaves.of(updates)])

        return jax.lax.scan(step, optimizer.init(weights), length=_TRIAL_STEPS)[1].any(axis=0)

    return [trial(0.0), trial(1.0)]


def _state_bytes(optimizer: Inner, state: Tree, leaves: Leaves) -> collections.Counter[int | None]:
    """The bytes that each weight owns, by its place."""
    costs: collections.Counter[int | None] = collections.Counter()
    for owner, x in zip(owners(state, optimizer.init, leaves), jax.tree.leaves(state), strict=True):
        costs[owner.weight if owner else None] += nbytes(x)
    return costs
