"""Reading a table's gradient, as slices, out of a backward pass.

JAX's gradient of a lookup is a scatter onto zeros, whose operands are the ids and the slices that
we want. Whatever was done to the table before the lookup is transposed, and comes after that
scatter. For `loss = f((2 * table)[ids])`, the backward pass is

    a = zeros(table.shape)
    b = scatter_add(a, ids, rows)       # `rows` is the gradient of `f`.
    c = mul(2, b)                       # The table's gradient.

`terms(c)` walks back from `c`. It finds the scatter, takes `IndexedSlices(ids, rows)` from it, and
on the way out applies the `mul` to those slices in place of the table. `_RULES` has such a function
for each primitive that can be applied to slices. Any other raises `NotSparseError`, so no part of a
gradient is ever dropped. A sum of several lookups gives a list of slices: the `Terms`.
"""

import contextlib
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from optaxx._gradients.interpreter import KEEPS_VALUES, Node, NotSparseError
from optaxx._gradients.sparse import collectives, rearranging, scatters
from optaxx._gradients.sparse.lookups import WRITES_ROWS
from optaxx._tables import bag_sums, gather_scatter
from optaxx._tables.arithmetic import cast_values, coalesced, without_ids
from optaxx._tables.bags import Bags
from optaxx._tables.indexed_slices import IndexedSlices, by_depth, from_bags, ids_of, view_of
from optaxx._tables.views import View

Terms = list[IndexedSlices]

_WHOLE = (
    "it is used whole, as in an L2 term, a sum or a norm. Put a penalty only on the rows that were "
    "looked up, and normalise rows after the lookup"
)
_CAUSES = {
    "dot_general": (
        "it is part of a matrix product, as tied output weights are. A sampled softmax looks up "
        "only the rows that it scores"
    ),
    "conv_general_dilated": "it is part of a convolution",
    "cond": "it is used inside lax.cond or lax.switch. Look the rows up before that",
    "scan": "a scan runs over its rows",
    "reduce_sum": "it is broadcast, or is mapped over together with its ids",
    "all_to_all": "its shards are exchanged before the lookup",
    "ppermute": "its shards are exchanged before the lookup",
}


def as_slices(gradient: Node) -> IndexedSlices:
    """Returns the gradient as slices. Raises `NotSparseError` rather than lose any part of it."""
    shape = gradient.shape
    dtype = gradient.value.dtype
    try:
        parts = []
        for use in gradient.summands():
            # A cast to the table's own dtype needs no sum first: `IndexedSlices` sums in float32.
            if use.primitive == "convert_element_type":
                use = use.operands[0]
            parts += [cast_values(_without_unit_axes(x), dtype) for x in terms(use)]
        total = _total(parts, gradient)
    except NotSparseError:
        if shape[0] > 1:
            raise
        # Layers broadcast a lone row rather than look it up.
        return IndexedSlices([0], gradient.value, shape)
    return rearranging.split_like(total, gradient.value)


def terms(node: Node) -> Terms:
    """Returns slices whose sum is the node's value."""
    if node.is_zero():
        return []
    summands = node.summands()
    if len(summands) > 1:
        return terms_of_all(summands)
    if isinstance(node.added, NotSparseError):
        raise node.added
    if node.added is not None:
        return [*terms_of_all(node.operands), *node.added]
    if node.primitive in KEEPS_VALUES:
        return terms(node.operands[0])
    if node.eqn and node.primitive in _RULES:
        return _RULES[node.primitive](node, node.eqn)
    if node.primitive in _CAUSES:
        raise NotSparseError(_CAUSES[node.primitive])
    if not _has_lookup(node):
        raise NotSparseError(_WHOLE)
    raise NotSparseError(f"its gradient comes from {node.primitive!r}, which optaxx cannot follow")


def terms_of_all(nodes: Sequence[Node]) -> Terms:
    """Returns slices whose sum is that of the nodes' values."""
    found = []
    for node in nodes:
        found += terms(node)
    return found


def _without_unit_axes(x: IndexedSlices) -> IndexedSlices:
    """A table of shape `[rows, 1]` is no stack, even if it is looked up as `table[ids, 0]`."""
    depth = view_of(x).depth
    while depth > 1 and x.shape[depth - 1] == 1:
        depth -= 1
        x = by_depth(x, depth)
    return x


def _total(parts: Terms, node: Node) -> IndexedSlices:
    if {0, 1} <= {part.axis for part in parts}:
        raise NotSparseError("it is looked up both by row and by column")
    if not parts:
        return IndexedSlices([], jnp.zeros(0, node.value.dtype), node.shape)
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2  # One after another, the first slices would be copied for each part.
    return _total(parts[:half], node) + _total(parts[half:], node)


def _has_lookup(node: Node) -> bool:
    """Whether a scatter is among the arrays of the node's size that it was computed from."""
    todo = [node]
    seen = set()
    while todo:
        x = todo.pop()
        if x.primitive in WRITES_ROWS or isinstance(x.added, list):
            return True
        seen.add(x)
        is_made_of_parts = x.primitive in ("concatenate", "pad", "stack")
        for operand in x.operands:
            is_as_large = math.prod(operand.shape) == math.prod(x.shape)
            if (is_as_large or is_made_of_parts) and operand not in seen:
                todo.append(operand)
    return False


def _scatter_add(node: Node, eqn: JaxprEqn) -> Terms:
    return [*terms(node.operands[0]), *_scattered(node, eqn)]


def _scattered(node: Node, eqn: JaxprEqn) -> Terms:
    """Reads the transpose of `stack[numbers]`, whose tables may be looked up in turn."""
    updates = node.operands[2]
    if len(updates.shape) > 2 and _has_lookup(updates):
        with contextlib.suppress(NotSparseError):
            return [scatters.rows_of_tables(eqn, node.operands[1], x) for x in terms(updates)]
    return [scatters.slices_of(eqn, node.operands, node.shape)]


def _add_bags(node: Node, eqn: JaxprEqn) -> Terms:
    """Reads the transpose of `embedding_bag`."""
    _, bags = eqn.params["structure"].unflatten(x.value for x in node.operands)
    added = from_bags(jax.tree.map(jnp.asarray, bags), View(node.shape))
    return [*terms(node.operands[0]), added]


def _update_slice(node: Node, eqn: JaxprEqn) -> Terms:
    """Reads the transpose of `table[i]`, whose result may in turn be a table, or of setting it."""
    before, update = node.operands[:2]
    if not before.is_zero():
        return _overwrite(node, eqn)
    try:
        parts = _terms_of_lookups(update)
    except NotSparseError:
        return [scatters.slices_of(eqn, node.operands, node.shape)]
    corner = scatters.corner_of(node.operands, node.shape)
    return [rearranging.placed(x, corner, node.shape) for x in parts]


def _terms_of_lookups(node: Node) -> Terms:
    """Like `terms`, but a constant part of the node, as in `row[:4]`, counts as no lookup."""
    if not _has_lookup(node):
        raise NotSparseError(_WHOLE)
    return terms(node)


def _overwrite(node: Node, eqn: JaxprEqn) -> Terms:
    """Reads the transpose of `table.at[rows].set(...)`, which passes no gradient to those rows."""
    update = node.operands[2 if node.primitive == "scatter" else 1]

    # The same write of ones shows which entries are overwritten.
    ones = Node(jnp.ones_like(update.value))
    operands = [ones if x is update else x for x in node.operands]
    written = scatters.slices_of(eqn, operands, node.shape)

    cleared = []
    for x in terms(node.operands[0]):
        view = view_of(x)
        is_in_a_stack = max(view.depth, view_of(written).depth) > 1
        covered = by_depth(written, view.depth) if is_in_a_stack else written
        if not update.is_zero() or view_of(covered) != view:
            raise NotSparseError("part of it is overwritten in a way that optaxx cannot follow")
        ids, values = rearranging.replicated_bags(x).flat()
        covered_ids, covered_values = rearranging.replicated_bags(covered).flat()
        hits = (ids[:, None] == covered_ids[None]).astype(values.dtype)
        is_gone = jnp.tensordot(hits, covered_values, 1) != 0
        x = from_bags(Bags(ids[:, None], jnp.where(is_gone, 0, values)), view)
        cleared.append(without_ids(x, is_gone.all(range(1, is_gone.ndim))))
    return cleared


def _cast(node: Node, eqn: JaxprEqn) -> Terms:
    source = node.operands[0]
    dtype = node.value.dtype
    if not jnp.issubdtype(source.value.dtype, jnp.inexact):
        raise NotSparseError(_WHOLE)
    parts = terms(source)
    if node.primitive == "reduce_precision" or not np.can_cast(source.value.dtype, dtype):
        parts = [coalesced(_total(parts, source))]  # It is the sum that is rounded.
        return [_entrywise(eqn, [cast_values(x, source.value.dtype).values], x) for x in parts]
    return [cast_values(x, dtype) for x in parts]


def _linear(node: Node, eqn: JaxprEqn) -> Terms:
    """Reads an element-wise operation that is linear in one operand, such as a mask."""
    # A select, or a complex number from its parts, is linear only if the other parts are zeros.
    needs_zeros = node.primitive in ("select_n", "complex")
    candidates = _LINEAR_IN[node.primitive]
    first_value = 1 if node.primitive == "select_n" else 0  # The condition comes before them.

    causes = []
    for place in candidates:  # A jaxpr does not say which operand is the gradient.
        others = [x for j, x in enumerate(node.operands) if j != place and j >= first_value]
        if node.operands[place].shape != node.shape:
            continue
        if needs_zeros and not all(x.is_zero() for x in others):
            continue
        try:
            parts = terms(node.operands[place])
        except NotSparseError as cause:
            causes.append(str(cause))
            continue
        if parts or not needs_zeros:
            return [_apply(node, eqn, place, x) for x in parts]
    raise NotSparseError(next((cause for cause in causes if cause != _WHOLE), _WHOLE))


def _apply(node: Node, eqn: JaxprEqn, place: int, x: IndexedSlices) -> IndexedSlices:
    """Applies an element-wise equation to slices, which stand for its operand at `place`."""
    if node.primitive in ("mul", "div"):
        other = node.operands[1 - place]
        if not other.shape:
            return x * other.value if node.primitive == "mul" else x / other.value

    operands = []
    for j, operand in enumerate(node.operands):
        if j == place:
            operands.append(cast_values(x, operand.value.dtype).values)
        else:
            whole = jnp.broadcast_to(operand.value, node.shape)
            operands.append(_entries_at(x, whole))
    return _entrywise(eqn, operands, x)


def _entries_at(x: IndexedSlices, whole: jax.Array) -> jax.Array:
    """Returns the entries of an array that `x` lists, shaped as its values are."""
    view = view_of(x)
    return gather_scatter.take(gather_scatter.flattened(whole, view.depth), ids_of(x), view.axis)


def _entrywise(eqn: JaxprEqn, operands: Sequence[jax.Array], x: IndexedSlices) -> IndexedSlices:
    params = {k: None if k == "sharding" else v for k, v in eqn.params.items()}
    return IndexedSlices(x.indices, eqn.primitive.bind(*operands, **params), x.shape, x.axis)


def _pad(node: Node, eqn: JaxprEqn) -> Terms:
    """Reads the transpose of `table[a:b, c:d]`."""
    source = node.operands[0]
    config = eqn.params["padding_config"]
    if not node.operands[1].is_zero():
        raise NotSparseError(_WHOLE)
    try:
        parts = terms(source)
    except NotSparseError:  # The slice is used whole: these are constant rows, or columns.
        cut = [d for d, n in enumerate(source.shape[:2]) if n < node.shape[d]]
        if not cut:
            raise
        parts = [IndexedSlices(np.arange(source.shape[cut[0]]), source.value, source.shape, cut[0])]
    return [rearranging.padded(x, config, node.shape) for x in parts]


def _part(node: Node, eqn: JaxprEqn) -> Terms:
    """Reads the transpose of joining the table to something else, such as a row for padding."""
    starts = [0] * len(node.shape)
    if node.primitive == "split":
        starts[eqn.params["axis"]] = int(sum(eqn.params["sizes"][: node.output]))
    elif any(step != 1 for step in eqn.params["strides"] or ()):
        raise NotSparseError("it is interleaved with something else before the lookup")
    else:
        starts = list(eqn.params["start_indices"])
    return [rearranging.cut(x, starts, node.shape) for x in terms(node.operands[0])]


def _joined(node: Node, eqn: JaxprEqn) -> Terms:
    """Reads the transpose of splitting a table, or of `for table in stack`."""
    axis = eqn.params["axis" if node.primitive == "stack" else "dimension"]
    corner = [0] * len(node.shape)
    found = []
    for part in node.operands:
        shape = list(part.shape)
        if node.primitive == "stack":
            shape.insert(axis, 1)
        for x in terms(part):
            x = rearranging.reshaped(x, tuple(shape)) if node.primitive == "stack" else x
            found.append(rearranging.placed(x, corner, node.shape))
        corner[axis] += shape[axis]
    return found


def _reshape(node: Node, eqn: JaxprEqn) -> Terms:
    """Reads the transpose of taking one table of a stack, or of flattening the stack."""
    source = node.operands[0]
    is_broadcast = math.prod(source.shape) != math.prod(node.shape)
    is_permuted = node.primitive == "reshape" and eqn.params["dimensions"] is not None
    if is_broadcast or is_permuted:
        raise NotSparseError(_WHOLE)
    return [rearranging.reshaped(x, node.shape) for x in _terms_of_lookups(source)]


def _transpose(node: Node, eqn: JaxprEqn) -> Terms:
    return [rearranging.transposed(x, eqn.params["permutation"]) for x in terms(node.operands[0])]


def _sum_over_devices(node: Node, eqn: JaxprEqn) -> Terms:
    """Reads the transpose of using a replicated table with each device's own ids."""
    if eqn.params.get("axis_index_groups"):
        raise NotSparseError("it is summed over groups of devices")
    return [collectives.summed(x, eqn.params["axes"]) for x in terms(node.operands[node.output])]


def _sum_and_split(node: Node, eqn: JaxprEqn) -> Terms:
    """Reads the transpose of gathering a sharded table before the lookup."""
    axes = eqn.params["axis_name"]
    dim = eqn.params["scatter_dimension"]
    if eqn.params["axis_index_groups"] or not eqn.params["tiled"]:
        raise NotSparseError("it is gathered by groups of devices, or along a new axis")
    starts = [jax.lax.axis_index(axes) * n if d == dim else 0 for d, n in enumerate(node.shape)]
    totals = [collectives.summed(x, axes) for x in terms(node.operands[0])]
    return [rearranging.cut(x, starts, node.shape) for x in totals]


_LINEAR_IN = {
    **dict.fromkeys(["div", "neg", "real", "imag", "conj"], (0,)),
    "mul": (0, 1),
    "complex": (0, 1),
    "select_n": (1, 2),
}
_RULES: dict[str, Callable[[Node, JaxprEqn], Terms]] = {
    **dict.fromkeys(_LINEAR_IN, _linear),
    "scatter-add": _scatter_add,
    bag_sums.add.name: _add_bags,
    "scatter": _overwrite,
    "dynamic_update_slice": _update_slice,
    **dict.fromkeys(["reshape", "squeeze", "broadcast_in_dim"], _reshape),
    "convert_element_type": _cast,
    "reduce_precision": _cast,
    "concatenate": _joined,
    "stack": _joined,
    "pad": _pad,
    "psum": _sum_over_devices,
    "psum_invariant": _sum_over_devices,
    "reduce_scatter": _sum_and_split,
    "slice": _part,
    "split": _part,
    "transpose": _transpose,
}
