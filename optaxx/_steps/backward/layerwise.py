"""The equations that treat each layer of a stack by itself, and so can be moved into a loop."""

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from optaxx._dtypes import shape_of
from optaxx._gradients import interpreter
from optaxx._gradients.interpreter import KEEPS_VALUES, Node

REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"}

_ENTRY_BY_ENTRY = {
    *KEEPS_VALUES,
    *("convert_element_type", "bitcast_convert_type", "reduce_precision", "stop_gradient"),
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
    *("square", "sqrt", "rsqrt", "pow", "integer_pow", "exp", "expm1", "log", "log1p", "tanh"),
    *("logistic", "round", "floor", "ceil", "real", "imag", "conj", "complex"),
    *("eq", "ne", "lt", "le", "gt", "ge", "is_finite", "select_n", "and", "or", "xor", "not"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic"),
}


def stacked_operands(eqn: JaxprEqn) -> list[Var] | None:
    """Returns the operands of which each layer needs its own slice. It needs the others whole.

    Returns `None` if the equation mixes the layers, which are on the first axis of its result.
    """
    if len(eqn.outvars) != 1 or not shape_of(eqn.outvars[0].aval):
        return None
    name = eqn.primitive.name
    depth = shape_of(eqn.outvars[0].aval)[:1]
    stacks = [x for x in eqn.invars if isinstance(x, Var) and shape_of(x.aval)[:1] == depth]

    if name in _ENTRY_BY_ENTRY or name == "iota":
        return stacks
    if name == "broadcast_in_dim":
        return stacks if eqn.params["broadcast_dimensions"][:1] == (0,) else []
    keeps_the_first_axis = (
        (name == "reshape" and eqn.params["dimensions"] is None)
        or (name == "transpose" and eqn.params["permutation"][0] == 0)
        or (name == "squeeze" and 0 not in eqn.params["dimensions"])
        or (name in REDUCTIONS and 0 not in eqn.params["axes"])
    )
    return stacks if stacks and keeps_the_first_axis else None


def for_one_layer(eqn: JaxprEqn, operands: list[jax.Array], layer: jax.Array) -> jax.Array:
    """Runs such an equation on slices, which like its result have a first axis of length 1."""
    params = dict(eqn.params)
    for key in params.keys() & {"shape", "new_sizes"}:
        params[key] = (1, *params[key][1:])
    with eqn.ctx.manager:
        (result,) = interpreter.plainly(eqn.replace(params=params), [Node(x) for x in operands])
    if eqn.primitive.name == "iota" and params["dimension"] == 0:
        return jnp.full_like(result.value, layer)
    return result.value
