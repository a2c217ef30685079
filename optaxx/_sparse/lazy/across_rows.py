"""Noticing what a function computes across the rows of a block.

A block has a row for each id, in order, and those of repeated ids are padding. Sums and norms
ignore padding. But a mean counts it, so its result would depend on how the gradient was written. A
matrix product over rows needs those that are not in the block. Neighbours in a block are not
neighbours in the table. And only a function that keeps rows apart can be given a few at a time.

A state cannot declare any of this, since a link such as `clip_by_block_rms` has none. So the
function is traced with a number of rows that no other axis has, by which its rows can be followed.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from optaxx._backends import dataflow
from optaxx._dtypes import shape_of
from optaxx._trees.leaves import Leaves
from optaxx._types import Shape, T, Tree

_PRIMES = 30_011, 40_009, 50_021, 60_013, 70_001, 80_021
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "cond"}
_FACTORISATIONS = {"geqrf", "qr", "svd", "triangular_solve"}
_SCANS = {"cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"}
_CUTS = {"dynamic_slice", "slice", "split"}
_KEEPS_ZEROS = {"abs", "add", "convert_element_type", "max", "sqrt", "square", "sub"}
# These keep rows apart if their results still have them.
_ROW_BY_ROW = frozenset(
    re.findall(
        r"\w+",
        """
        abs add add_any and atan2 bitcast_convert_type broadcast_in_dim ceil clamp complex conj
        convert_element_type copy div eq erf exp exp2 expm1 floor ge gt imag integer_pow is_finite
        le log log1p logistic lt max min mul ne neg not optimization_barrier or pow real reduce_and
        reduce_max reduce_min reduce_or reduce_precision reduce_sum rem reshape reshard round rsqrt
        select_n shift_left shift_right_arithmetic shift_right_logical sign sqrt square squeeze
        stop_gradient sub tanh transpose xor
        """,
    )
)


class Block(NamedTuple):
    """An argument that is some rows of a table."""

    table: jax.ShapeDtypeStruct
    axis: int

    def with_rows(self, rows: int) -> jax.ShapeDtypeStruct:
        shape = list(self.table.shape)
        shape[self.axis] = rows
        return jax.ShapeDtypeStruct(shape, self.table.dtype)


def keeps_rows_apart(
    updates_of: Callable[[dict[str, jax.Array], T], Tree],
    gradients: dict[str, Block],
    weights_and_state: Tree,
    shapes: Iterable[Shape],
) -> bool:
    """Returns whether each row's update depends on that row alone.

    It raises if blocks of rows cannot stand in for the tables at all.

    Args:
        updates_of: Takes a step, given arrays in place of the next two arguments.
        gradients: The tables' gradients.
        weights_and_state: A tree of the other blocks.
        shapes: Those of all the arrays that the step reads.
    """
    if not gradients:
        return True
    lengths = tuple(itertools.chain(*shapes))
    rows, other_rows = [prime for prime in _PRIMES if not _has_rows(lengths, prime)][:2]

    def traced(rows: int) -> Jaxpr:
        blocks = gradients, weights_and_state
        stand_ins = jax.tree.map(
            lambda x: x.with_rows(rows), blocks, is_leaf=lambda x: isinstance(x, Block)
        )
        return jax.make_jaxpr(lambda *x: list(Leaves(updates_of(*x))))(*stand_ins).jaxpr

    try:
        jaxpr = traced(rows)
    except jax.errors.JAXTypeError:  # It branches on values in Python, and so runs only eagerly.
        return False

    # The gradient is zero outside its block, so a product over its rows alone loses nothing.
    others = set(jaxpr.invars[len(gradients) :])
    reads_more = any(_reads(eqn, others) for eqn in jaxpr.eqns)
    for eqn in dataflow.equations(jaxpr):
        if _goes_by_position(eqn, rows) or (reads_more and _multiplies_rows(eqn, rows)):
            raise ValueError(
                f"A transformation inside lazy mixes a table's rows ({eqn.primitive.name!r}), as "
                "Muon and Shampoo do. It would get only the batch's rows, and give a wrong step. "
                "Give the table an element-wise rule, with param_groups if the other leaves need "
                "this one."
            )

    # A constant that changes with the number of rows can only have been computed from it.
    if _constants(jaxpr) != _constants(traced(other_rows)):
        raise ValueError(
            "A transformation inside lazy takes a mean over a table's rows, as Adafactor and "
            "clip_by_block_rms do, or uses their number in another way. The result would depend "
            "on how often ids repeat. Give the table another rule, with param_groups if the other "
            "leaves need this one."
        )

    if all(_keeps_rows_apart(eqn, rows) for eqn in dataflow.equations(jaxpr)):
        return True
    padding = [0.0] * len(jaxpr.invars)
    dataflow.follow(jaxpr, padding, _known_value, functools.partial(_value_in_padding, rows))
    return False


def _known_value(var: Var | Literal) -> float:
    return 0.0 if isinstance(var, Literal) and not np.any(var.val) else 1.0


def _value_in_padding(rows: int, eqn: JaxprEqn, operands: list[float]) -> float:
    """Follows the zeros of padding through a step. It gives 0, NaN, or 1 for any other value."""
    name = eqn.primitive.name
    has_nan = any(map(math.isnan, operands))
    if has_nan and not _keeps_rows_apart(eqn, rows):
        raise ValueError(
            "A rule inside lazy divides by its state with no eps, and then a norm is taken over "
            "the rows. A repeated id leaves a row of zeros, whose NaN would spread to all. Give "
            "the rule an eps above 0."
        )
    if name in ("div", "rsqrt") and operands[-1] == 0:
        return math.nan
    if name in ("pow", "integer_pow") and operands[0] == 0:
        exponent = eqn.params["y"] if name == "integer_pow" else getattr(eqn.invars[1], "val", 1)
        return math.nan if np.any(exponent < 0) else 0.0
    if name == "select_n":  # As in `where(nu > 0, rsqrt(nu), 0)`.
        return math.nan if all(map(math.isnan, operands[1:])) else 1.0
    if has_nan or name in ("mul", "div"):
        return math.prod(operands)
    return max(operands) if name in _KEEPS_ZEROS else 1.0


def _reads(eqn: JaxprEqn, variables: set[Var]) -> bool:
    return any(isinstance(var, Var) and var in variables for var in eqn.invars)


def _has_rows(shape: Shape, rows: int) -> bool:
    """Whether an axis runs along the rows, perhaps flattened together with other axes."""
    return any(length and length % rows == 0 for length in shape)


def _goes_by_position(eqn: JaxprEqn, rows: int) -> bool:
    """Whether an equation tells rows by their place in the block, as a shift or a cut does."""
    name = eqn.primitive.name
    if name == "concatenate":  # Flat vectors are left out, since `optax.flatten` joins those.
        shapes = [shape_of(var.aval) for var in eqn.invars]
        return any(len(shape) > 1 and shape[eqn.params["dimension"]] == rows for shape in shapes)
    shape = shape_of(eqn.invars[0].aval) if eqn.invars else ()
    if not _has_rows(shape, rows):
        return False
    row_axes = {axis for axis, length in enumerate(shape) if _has_rows((length,), rows)}

    if name in _SCANS:
        return eqn.params["axis"] in row_axes
    if name == "rev":
        return not row_axes.isdisjoint(eqn.params["dimensions"])
    if name in _CUTS:
        return not all(_has_rows(shape_of(var.aval), rows) for var in eqn.outvars)
    if name == "pad":
        return any(any(eqn.params["padding_config"][axis]) for axis in row_axes)
    if name == "gather":
        each_from_its_own = eqn.params["dimension_numbers"].operand_batching_dims
        sizes = eqn.params["slice_sizes"]
        return any(sizes[axis] < shape[axis] for axis in row_axes.difference(each_from_its_own))
    if name.startswith("reduce_window"):
        return any(eqn.params["window_dimensions"][axis] > 1 for axis in row_axes)
    if name == "conv_general_dilated":
        _, _, *spatial_axes = eqn.params["dimension_numbers"].lhs_spec
        return not row_axes.isdisjoint(spatial_axes)
    return False


def _multiplies_rows(eqn: JaxprEqn, rows: int) -> bool:
    """Whether an equation is a matrix product or a factorisation that brings rows together."""
    shapes = [shape_of(var.aval) for var in eqn.invars]
    if not any(rows in shape for shape in shapes):
        return False
    if eqn.primitive.name != "dot_general":
        return eqn.primitive.name in _FACTORISATIONS

    (summed_axes, _), _ = eqn.params["dimension_numbers"]
    sums_over_rows = any(shapes[0][axis] == rows for axis in summed_axes)
    result = shape_of(eqn.outvars[0].aval)
    is_a_norm = not result  # As in `vdot`.
    return (sums_over_rows and not is_a_norm) or result.count(rows) > 1


def _keeps_rows_apart(eqn: JaxprEqn, rows: int) -> bool:
    name = eqn.primitive.name
    if name in _CALLS or not any(rows in shape_of(var.aval) for var in eqn.invars):
        return True
    return name in _ROW_BY_ROW and all(rows in shape_of(var.aval) for var in eqn.outvars)


def _constants(jaxpr: Jaxpr) -> set[bytes]:
    """Returns the scalars in a program. Unsigned ones are strides in rounding, and left out."""
    found = set()
    for eqn in dataflow.equations(jaxpr):
        for var in eqn.invars:
            if isinstance(var, Literal) and not shape_of(var.aval):
                value = np.asarray(var.val)
                if value.dtype.kind != "u":
                    found.add(value.tobytes())
    return found
