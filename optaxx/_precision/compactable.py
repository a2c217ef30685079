"""Which arrays of an optimizer's state may be rounded to one byte.

An array qualifies if it has an entry for each entry of a weight, and is not a copy of the weights.
Its shape alone cannot tell that: for a square weight, Shampoo's factors have the same one. So it
must also be twice as wide when every weight is.

That test decides the dtypes of a saved state, so it is part of the released format. It must not be
replaced by `describe`, which answers otherwise for a rule that goes by its weights' sizes.
"""

from collections.abc import Callable, Sequence

import jax
import jax.core
import jax.numpy as jnp
import optax

from optaxx._backends import meshes
from optaxx._dtypes import dtype_of, is_float, shape_of
from optaxx._precision.storage import formats, int8
from optaxx._precision.storage.formats import Stored
from optaxx._state import base, probing, search
from optaxx._state.classes import Quantized
from optaxx._state.probing import Start
from optaxx._state.traits import MOMENTS, Does, Holds
from optaxx._trees import flax_boxes, paths
from optaxx._trees.leaves import Leaves, is_placeholder
from optaxx._types import Tree

_CENTRED = (
    "centred RMSProp. It subtracts two moments that may be nearly equal, and from rounded ones the "
    "result could be negative."
)
_FROM_SUMS = "{}. It computes the weights themselves from its sums, so they would be as coarse."
_REFUSED = {  # By the name of the state.
    "ScaleByRStdDevState": _CENTRED,
    "ScaleByRStdDevWithCountState": _CENTRED,
    "COCOBState": _FROM_SUMS.format("COCOB"),
    "MadgradState": _FROM_SUMS.format("MADGRAD"),
}


def rounds_its_own(state: Tree) -> bool:
    """Whether this is the state of one of our rules, which work on int8 as it is."""
    return base.is_ours(state) and Does.ROUNDS_SLOTS in state.traits().does


def first_state(init: Callable[[Tree], Tree], params: Tree) -> Tree:
    """Returns `init(params)`, with a `Quantized` for each field that mirrors the parameters."""
    state = formats.init_wide(init, params)
    for found, _ in search.find(state):
        if type(found).__name__ in _REFUSED:
            raise ValueError(f"compact_state cannot hold {_REFUSED[type(found).__name__]}")

    names = [paths.dotted(path) for path, _ in paths.flatten(params, hidden=True)]
    all_starts = iter(_starts(init, state, Leaves(params)))

    def compacted(field: search.Field) -> Tree:
        leaves = jax.tree.leaves(field.tree, is_leaf=paths.is_leaf)
        starts = [None if x is None else next(all_starts) for x in leaves]
        if not _may_round(field):
            return field.tree
        if is_placeholder(params):
            inside = jax.tree.leaves(field.tree, is_leaf=is_placeholder)
            is_per_weight = any(map(is_placeholder, inside))
            return formats.for_map_params(field.tree) if is_per_weight else field.tree
        if not any(starts) and not _mirrors(field.tree, names):
            return field.tree

        codec = formats.codec_for(field.state, field.name)
        stored = [_first(x, start, codec) for x, start in zip(leaves, starts, strict=True)]
        codes, scales = formats.from_leaves(stored, like=Quantized(field.tree, field.tree))
        return Quantized(codes, flax_boxes.with_fewer_axes(scales))

    return search.map_fields(compacted, state)


def _may_round(field: search.Field) -> bool:
    if isinstance(field.tree, Quantized | optax.ApplyEvery):
        return False
    return search.holds(field.state, field.name) in (*MOMENTS, Holds.UNKNOWN)


def _starts(init: Callable[[Tree], Tree], state: Tree, weights: Leaves) -> list[Start | None]:
    """Returns how each array of the state starts, or `None` if it must not be rounded."""
    shapes = {shape_of(weight) for weight in weights if shape_of(weight)}
    wider = probing.with_double_width(init, weights) if shapes else {}

    starts = []
    for path, array in paths.arrays(state):
        shape = shape_of(array)
        probed = wider.get(path)
        qualifies = (
            probed is not None
            and shape in shapes
            and probed.shape == probing.doubled(shape)
            and probed.start is not Start.FROM_WEIGHTS
            and is_float(array)
            and dtype_of(array).itemsize <= 4
        )
        starts.append(probed.start if probed and qualifies else None)
    return starts


def _first(x: jax.Array, start: Start | None, codec: int8.Codec) -> Stored:
    """Returns an array of a new state in the form in which it is stored."""
    if start is None or not formats.is_large(x):
        return x
    row_axes = formats.scale_axes(x)
    if row_axes is None:
        return x.astype(jnp.bfloat16)
    if start is Start.VARIED or not isinstance(x, jax.core.Tracer):
        return codec.to_nearest(x, x, row_axes)

    # One column gives the scales. XLA would take minutes to find a large constant's maximum while
    # compiling, and `reset_rows` would compute it for every row.
    whole_rows = meshes.reshard(x, meshes.spec_of(x)[:row_axes], meshes.mesh_of(x))
    column_shape = [*x.shape[:row_axes], *[1] * (x.ndim - row_axes)]
    column = jax.lax.slice(whole_rows, [0] * x.ndim, column_shape)
    return codec.to_nearest(x, column, row_axes)


def _mirrors(field: Tree, names: Sequence[str]) -> bool:
    """Whether a field has a place for each weight, as `optax.tree.map_params` would find."""
    if names == [""]:  # The parameters are one array.
        return any(map(shape_of, jax.tree.leaves(field)))
    known = set(names)
    for path, _ in paths.flatten(field, hidden=True):
        if any(paths.dotted(path[i:]) in known for i in range(len(path))):
            return True
    return False
