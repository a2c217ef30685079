"""What an optimizer does to each parameter, as a table."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxx._foundations import checks, nesting, paths, states
from optaxx._foundations.display import Text, nbytes, size_in_words
from optaxx._foundations.dtypes import wide_dtype
from optaxx._foundations.leaves import Leaves
from optaxx._foundations.masks import Mask
from optaxx._foundations.slices import IndexedSlices, is_sparse

_TRIAL_STEPS = 32


def summary(
    optimizer: optax.GradientTransformation | optax.MultiSteps,
    params: optax.Params,
    *,
    sparse: Mask = False,
) -> str:
    """A table of what decays, what is frozen, sparse or pruned, and the bytes of state.

    It works for any optimizer, by watching 32 steps on stand-in weights: a leaf decays if
    it moves with no gradient, and is frozen if it does not move with one. So it takes the
    memory of training, and an optimizer that waits longer than that looks frozen.

    Args:
        optimizer: The whole optimizer.
        params: The parameters.
        sparse: A mask of the leaves whose gradients will be `IndexedSlices`.

    Examples:
        >>> params = {"bias": jnp.ones(8), "table": jnp.ones((1000, 8))}
        >>> tx = optaxx.lazy(optaxx.adam(weight_decay=0.1, mask="table"))
        >>> summary(tx, params, sparse="table")
        path   shape            update  decays  pruned  state
        bias   float32[8]       dense   no      -       64 B
        table  float32[1000,8]  sparse  yes     -       64.0 kB
        total                                           64.1 kB
    """
    optimizer = checks.transformation("optimizer", optimizer)
    leaves, state = Leaves(params), optimizer.init(params)
    decays, trains = _moves(optimizer, leaves)
    grads = [
        IndexedSlices([0], jnp.zeros((1, *w.shape[1:])), w.shape) if chosen else w
        for w, chosen in zip(leaves, leaves.selected(sparse, "sparse"), strict=True)
    ]
    steps = jax.eval_shape(lambda: optimizer.update(leaves.replace(grads), state, params)[0])
    costs, pruned = _state_bytes(state, leaves), {}
    for found in nesting.find(state, states.PruneState):
        pruned.update(paths.named(found.state.pruned))

    rows = [("path", "shape", "update", "decays", "pruned", "state")]
    for i, (name, w, step) in enumerate(zip(leaves.names, leaves, leaves.of(steps), strict=True)):
        rows.append(
            (
                name,
                f"{jnp.result_type(w)}[{','.join(map(str, jnp.shape(w)))}]",
                ("sparse" if is_sparse(step) else "dense") if trains[i] else "frozen",
                "yes" if decays[i] else "no",
                f"{pruned[name].mean():.0%}" if name in pruned else "-",
                size_in_words(costs[name]),
            )
        )
    rows.append(("total", "", "", "", "", size_in_words(nbytes(state))))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return Text("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def _moves(optimizer: Any, leaves: Leaves) -> list[jax.Array]:
    """Whether each leaf moves under gradients of 0, and under gradients of 1."""

    @jax.jit
    def trial(gradient: jax.Array) -> jax.Array:
        # Wide, so that the least step shows, and equal, so that none is pruned.
        ones = [jnp.ones_like(w, wide_dtype(w)) for w in leaves]
        weights, grads = leaves.replace(ones), leaves.replace(gradient * x for x in ones)

        def step(state: Any, _: None) -> Any:
            updates, state = optimizer.update(grads, state, weights)
            return state, jnp.array([x.any() for x in leaves.of(updates)])

        return jax.lax.scan(step, optimizer.init(weights), length=_TRIAL_STEPS)[1].any(axis=0)

    return [trial(0.0), trial(1.0)]


def _state_bytes(state: Any, leaves: Leaves) -> collections.Counter[str]:
    """By parameter: the state whose path ends in the parameter's."""
    costs: collections.Counter[str] = collections.Counter()
    shapes = dict(zip(leaves.names, map(jnp.shape, leaves), strict=True))
    for path, x in paths.flatten(state):
        endings = (paths.dotted(path[i:]) for i in range(1, len(path) + 1))
        owner = next((name for name in endings if name in shapes), None)
        if owner is not None and x is not None and jnp.shape(x) == shapes[owner][: jnp.ndim(x)]:
            costs[owner] += nbytes(x)
    return costs
