"""What an optimizer does to each parameter, as a table."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import optax

from optaxx._dtypes import is_half, is_integer, wide_dtype
from optaxx._precision.storage import precise_weights
from optaxx._state import classes, search
from optaxx._state.checks import forgotten_calls, link_order
from optaxx._state.description import Part, describe
from optaxx._state.printing import Text, aligned, nbytes, size_in_words
from optaxx._state.traits import Does
from optaxx._state.wrapping import Inner, as_inner
from optaxx._tables.indexed_slices import IndexedSlices, Leaf, is_sparse
from optaxx._tables.kernels import kernel
from optaxx._trees import flax_boxes, paths
from optaxx._trees.leaves import Leaves
from optaxx._trees.masks import Mask
from optaxx._types import T, Tree

_TRIAL_STEPS = 32
_MOST_CALLS = 4096
_Trial = tuple[jax.Array, jax.Array, Tree]  # The calls, whether each leaf has moved, and the state.


def summary(
    optimizer: optax.GradientTransformation | optax.MultiSteps,
    params: Tree,
    *,
    sparse: Mask = False,
) -> str:
    """A table of what decays, what is frozen, sparse or pruned, and the bytes of state.

    It works for any optimizer, by watching 32 steps on stand-in weights: a leaf decays if
    it moves with no gradient, and is frozen if it does not move with one. So it takes the
    memory of training. If nothing has moved by then, as in a long window, it watches for longer.

    If the leaves have different rules, or a trust ratio, a column names them. If any state is in
    int8, another names those fields.

    If any step is sparse, a line says whether its steps use the native kernels, or else why not.
    Another names any half-precision weights whose small steps are lost, as under a stock optimizer.
    A third names any of Flax's float8 statistics that would be trained.

    Args:
        optimizer: The whole optimizer.
        params: The parameters, or their `jax.ShapeDtypeStruct`s. With those, the pruned shares
            are unknown. An NNX model's statistics, such as BatchNorm's, are left out.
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
        Sparse steps use ...
    """
    tx = as_inner("optimizer", optimizer)
    is_statistic = flax_boxes.is_statistic
    params = flax_boxes.read_mutable(params)
    params = jax.tree.map(lambda x: None if is_statistic(x) else x, params, is_leaf=is_statistic)
    leaves = Leaves(params)
    weights = leaves.arrays()
    is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in weights)
    state = _traced(tx.init, params) if is_abstract else tx.init(params)
    with forgotten_calls.dense_on_purpose():
        decays, trains = _moves(tx, leaves)

    grads: list[Leaf] = list(weights)
    for i, is_table in enumerate(leaves.selected(sparse, "sparse")):
        if is_table:
            shape = weights[i].shape
            grads[i] = IndexedSlices([0], jnp.zeros((1, *shape[1:])), shape)
    are_rounded = []

    def update(arguments: tuple[Tree, Tree, Tree]) -> Tree:
        updates, _ = tx.update(*arguments)
        are_rounded.extend(link_order.known(x).is_rounded for x in leaves.matching(updates))
        return updates

    with forgotten_calls.dense_on_purpose():
        updates = _traced(update, (leaves.replace(grads), state, params))
    kinds = ["sparse" if is_sparse(x) else "dense" for x in leaves.of(updates, "update")]

    owned: list[list[tuple[Part, jax.Array]]] = [[] for _ in weights]
    for part, array in zip(describe(state, tx.init, leaves), jax.tree.leaves(state), strict=True):
        if part.weight is not None:
            owned[part.weight].append((part, array))
    pruned = _pruned_shares(state, is_abstract)

    rows = []
    for i, (name, weight) in enumerate(zip(leaves.names, weights, strict=True)):
        row = {
            "path": name,
            "shape": f"{jnp.result_type(weight)}[{','.join(map(str, jnp.shape(weight)))}]",
            "update": kinds[i] if trains[i] else "frozen",
            "decays": "yes" if decays[i] else "no",
            "pruned": pruned.get(name, "-"),
            "state": size_in_words(nbytes([array for _, array in owned[i]])),
            "rule": _listed(_rule_name(part) for part, _ in owned[i]),
            "int8": _listed(_int8_field(part, array) for part, array in owned[i]),
        }
        rows.append(row)

    titles = ["path", "shape", "update", "decays", "pruned", "state"]
    has_several_rules = len({row["rule"] for row in rows} - {"-"}) > 1
    if has_several_rules or search.find(state, classes.TrustRatioState):
        titles.append("rule")
    if any(row["int8"] != "-" for row in rows):
        titles.append("int8")
    rows.append({"path": "total", "state": size_in_words(nbytes(state))})

    cells = [[row.get(title, "") for title in titles] for row in rows]
    lines = aligned([titles, *cells], left=len(titles))
    tables = [
        weight for weight, row in zip(weights, rows, strict=False) if row["update"] == "sparse"
    ]
    if tables:
        lines.append(kernel.in_use(tables))
    lines += _cautions(leaves, trains, are_rounded, state)
    return Text("\n".join(lines))


def _cautions(leaves: Leaves, trains: jax.Array, are_rounded: list[bool], state: Tree) -> list[str]:
    """Returns a line for each kind of leaf that would be trained badly."""
    looked_after = precise_weights.keepers(state)
    coarse = []
    statistics = []
    for i, (name, weight) in enumerate(zip(leaves.names, leaves, strict=True)):
        if trains[i] and is_half(weight) and not are_rounded[i] and name not in looked_after:
            coarse.append(name)
        if trains[i] and not leaves.are_gradients[i]:
            statistics.append(name)

    lines = []
    if coarse:
        lines.append(
            "Small steps are rounded away from these half-precision weights: "
            f"{paths.preview(coarse)}. End the chain in our learning rate, or wrap it in "
            "master_weights or stochastic_rounding."
        )
    if statistics:
        lines.append(
            f"These float8 statistics would be trained as weights: {paths.preview(statistics)}. "
            "Overwrite them with their gradients, as Flax's TrainState does."
        )
    return lines


def _traced(fn: Callable[[T], Tree], tree: T) -> Tree:
    """Like `jax.eval_shape`, for a tree that may also hold things other than arrays."""
    flat, structure = jax.tree.flatten(tree)
    arrays = {i: x for i, x in enumerate(flat) if hasattr(x, "shape")}

    def call(arrays: dict[int, jax.Array]) -> Tree:
        return fn(structure.unflatten(arrays.get(i, x) for i, x in enumerate(flat)))

    return jax.eval_shape(call, arrays)


def _moves(optimizer: Inner, leaves: Leaves) -> list[jax.Array]:
    """Whether each leaf moves under gradients of 0, and under gradients of 1."""

    @jax.jit
    def trial(gradient: jax.Array, most_calls: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Wide, so that the least step shows, and equal, so that none is pruned.
        ones = [jnp.ones_like(w, wide_dtype(w)) for w in leaves.arrays()]
        weights = leaves.replace(ones)
        grads = leaves.replace(gradient * x for x in ones)

        first = optimizer.init(weights)
        extra = {"flush": True} if search.find(first, classes.AccumulateState) else {}

        def step(carry: _Trial) -> _Trial:
            calls, moved, state = carry
            updates, state = optimizer.update(grads, state, weights, **extra)
            return (
                calls + 1,
                moved | jnp.array([x.any() for x in leaves.of(updates, "update")], bool),
                state,
            )

        def goes_on(carry: _Trial) -> jax.Array:
            calls, moved, _ = carry
            return (calls < _TRIAL_STEPS) | (~moved.any() & (calls < most_calls))

        start = jnp.array(0), jnp.zeros(len(ones), bool), first
        return jax.lax.while_loop(goes_on, step, start)[:2]

    calls, trains = trial(1.0, _MOST_CALLS)
    return [trial(0.0, calls)[1], trains]


def _pruned_shares(state: Tree, is_abstract: bool) -> dict[str, str]:
    shares = {}
    for found in search.find(state, classes.PruneState):
        for name, pruned in paths.named(found.state.pruned).items():
            shares[name] = "?" if is_abstract else f"{pruned.mean():.0%}"
    return shares


def _rule_name(part: Part) -> str | None:
    """Returns the name of the rule that keeps an array, or `None` if a wrapper keeps it."""
    state = part.field.state
    if isinstance(state, classes.TrustRatioState):  # It is what tells LAMB from Adam.
        return "trust ratio"
    does = search.traits_of(state).does
    if state is None or does & Does.PERIODIC or not does & (Does.KEEPS_GRADIENTS | Does.UNKNOWN):
        return None
    return type(state).__name__.removesuffix("State").removeprefix("ScaleBy")


def _int8_field(part: Part, array: jax.Array) -> str | None:
    return part.field.name if part.is_in_int8_field and is_integer(array) else None


def _listed(names: Iterable[str | None]) -> str:
    distinct = dict.fromkeys(name for name in names if name)
    return ", ".join(distinct) or "-"
