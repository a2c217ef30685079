"""Reading a table's gradient, as slices, out of the jaxpr of a backward pass.

There, the gradient of a table that is only looked up is a few `scatter-add`s onto zeros.
`evaluate` replays the jaxpr and remembers where each value came from; `as_slices` walks
back from a gradient to the operands of those scatters. The dense gradient is left unused,
and `jit` removes it.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple, cast

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from optaxx._foundations import accelerators, rows
from optaxx._foundations.dtypes import is_float
from optaxx._foundations.slices import IndexedSlices, cast_values
from optaxx._foundations.types import Shape

_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr", "closed_call": "call_jaxpr"}
_KEEPS_VALUES = {"convert_element_type", "copy", "name", "reshard", "sharding_constraint"}
_CAUSES = {
    ("dot_general", "transpose"): "it is multiplied or transposed, as tied output weights are",
    ("scan", "while", "cond"): "it is used inside scan, while_loop or cond",
    ("pad", "split", "reshape"): "it is sliced, reshaped or indexed by a Python number",
}


class NotSparseError(Exception):
    """The table has a use that is not a lookup. The message gives the cause."""


class Node(NamedTuple):
    """A value, with the equation and the operands that gave it."""

    value: jax.Array
    eqn: JaxprEqn | None = None
    operands: Sequence["Node"] = ()

    @property
    def primitive(self) -> str:
        return self.eqn.primitive.name if self.eqn else "constant"

    @property
    def params(self) -> dict[str, object]:
        return self.eqn.params if self.eqn else {}


def evaluate(
    jaxpr: Jaxpr, consts: Sequence[jax.Array], args: Sequence[Node], shapes: Collection[Shape]
) -> list[Node]:
    """Replays `jaxpr`, stepping into the calls that take or return an array of one of `shapes`."""
    nodes = [*map(Node, consts), *args]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], nodes, strict=True))

    def read(var: Var | Literal) -> Node:
        return Node(var.val) if isinstance(var, Literal) else known[var]

    def is_table(aval: object) -> bool:
        return getattr(aval, "shape", None) in shapes

    for eqn in jaxpr.eqns:
        operands = [read(var) for var in eqn.invars]
        if eqn.primitive.name in _CALLS and any(
            is_table(v.aval) for v in (*eqn.invars, *eqn.outvars)
        ):
            if eqn.params.get("prevent_cse") and eqn.params.get("differentiated"):
                # This is what keeps XLA from undoing `jax.checkpoint`.
                held = [i for i, var in enumerate(eqn.invars) if not is_table(var.aval)]
                values = jax.lax.optimization_barrier([operands[i].value for i in held])
                for i, value in zip(held, values, strict=True):
                    operands[i] = Node(value)
            body = eqn.params[_CALLS[eqn.primitive.name]]
            consts = getattr(body, "consts", ())
            results = evaluate(getattr(body, "jaxpr", body), consts, operands, shapes)
        elif eqn.primitive.name == "gather" and is_table(eqn.invars[0].aval):
            with eqn.ctx.manager:
                results = [Node(_look_up(eqn, *operands), eqn, operands)]
        else:
            with eqn.ctx.manager:
                params = eqn.primitive.get_bind_params(eqn.params)
                out = eqn.primitive.bind(*(x.value for x in operands), **params)
            values = out if eqn.primitive.multiple_results else [out]
            results = [Node(value, eqn, operands) for value in values]
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _look_up(gather: JaxprEqn, table: Node, starts: Node) -> jax.Array:
    """Replays a lookup in the form that reads no more of the table than its rows."""
    params, fill = gather.params, gather.params["fill_value"]
    if table.primitive == "convert_element_type" and (not fill or np.isnan(fill)):
        source = table.operands[0]
        if is_float(source.value) and is_float(table.value):
            return _look_up(gather, source, starts).astype(table.value.dtype)
    x, ids = table.value, starts.value
    by_row = jax.lax.GatherDimensionNumbers((np.ndim(ids) - 1,), (0,), (0,))
    whole_rows = params["dimension_numbers"] == by_row and params["slice_sizes"][1:] == x.shape[1:]
    if whole_rows and accelerators.is_narrow(x) and not any(jax.typeof(x).sharding.spec):
        return accelerators.gather_rows(x, ids, params["mode"], fill)
    return gather.primitive.bind(x, ids, **params)


def as_slices(gradient: Node) -> IndexedSlices:
    """The gradient as slices. Raises `NotSparseError` rather than lose any part of it."""
    shape, dtype = gradient.value.shape, gradient.value.dtype
    parts = _terms(gradient) or [IndexedSlices([], jnp.zeros(0, dtype), shape)]
    if len({part.axis for part in parts}) > 1:
        raise NotSparseError("it is looked up both by row and by column")
    return cast_values(sum(parts[1:], parts[0]), dtype)


def _terms(node: Node) -> list[IndexedSlices]:
    name, operands = node.primitive, node.operands
    if _is_zero(node):
        return []
    if name in ("add_any", "add") and len({np.shape(x.value) for x in operands}) == 1:
        return _terms(operands[0]) + _terms(operands[1])
    if name in _KEEPS_VALUES:
        return _terms(operands[0])
    if name in ("mul", "div") and not np.ndim(operands[1].value):
        factor = operands[1].value
        return [x * factor if name == "mul" else x / factor for x in _terms(operands[0])]
    if name == "mul" and not np.ndim(operands[0].value):
        return [x * operands[0].value for x in _terms(operands[1])]
    if name == "scatter-add":
        return [*_terms(operands[0]), _scattered(node)]
    if name == "dynamic_update_slice" and _is_zero(operands[0]):
        starts = jnp.stack([x.value for x in operands[2:]])[None]
        windows, shape = operands[1].value[None], node.value.shape
        return [_windows(starts, range(len(shape)), windows, shape, clamp=True)]
    cause = next((why for names, why in _CAUSES.items() if name in names), None)
    cause = cause or "it is used whole, as by an L2 term in the loss"
    raise NotSparseError(f"{cause} (its gradient comes from {name!r})")


def _is_zero(node: Node) -> bool:
    if node.primitive == "broadcast_in_dim" or node.primitive in _KEEPS_VALUES:
        return _is_zero(node.operands[0])
    constant = node.eqn is None and not isinstance(node.value, jax.core.Tracer)
    return constant and not np.any(node.value)


def _scattered(node: Node) -> IndexedSlices:
    starts, updates = (rows.replicate(jnp.asarray(x.value)) for x in node.operands[1:])
    dims = cast(jax.lax.ScatterDimensionNumbers, node.params["dimension_numbers"])
    shape = node.value.shape
    if dims.operand_batching_dims:
        raise NotSparseError("it is mapped over, or indexed along an axis entry by entry")
    batch = [d for d in range(updates.ndim) if d not in dims.update_window_dims]
    sizes = iter(updates.shape[d] for d in dims.update_window_dims)
    window = [1 if d in dims.inserted_window_dims else next(sizes) for d in range(len(shape))]
    starts = starts.reshape(-1, starts.shape[-1])
    windows = updates.transpose(*batch, *dims.update_window_dims).reshape(len(starts), *window)
    clamp = node.params["mode"] == jax.lax.GatherScatterMode.CLIP
    return _windows(starts, dims.scatter_dims_to_operand_dims, windows, shape, clamp=clamp)


def _windows(
    starts: jax.Array, dims: Sequence[int], windows: jax.Array, shape: Shape, *, clamp: bool
) -> IndexedSlices:
    """Slices from `windows[i]`, which starts at `starts[i, k]` on the axis `dims[k]`."""
    for axis in (d for d in dims if d < 2):
        if windows.shape[1:] == (*shape[:axis], 1, *shape[axis + 1 :]):
            break
    else:
        raise NotSparseError("it is indexed by something other than whole rows or columns")
    ids = starts[:, list(dims).index(axis)]
    if clamp:
        ids = ids.clip(0, min(shape[axis] - 1, jnp.iinfo(ids.dtype).max))
    else:  # A window that sticks out on any axis is dropped.
        ids = rows.valid_ids(ids, shape[axis])
        for k in (k for k, d in enumerate(dims) if d != axis):
            ids = jnp.where(starts[:, k] == 0, ids, shape[axis])
    return IndexedSlices(ids, jnp.moveaxis(windows.squeeze(axis + 1), 0, axis), shape, axis)
