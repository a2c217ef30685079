"""Refusing a train step that has left out `scale_loss`, `catch_up` or `sparse_value_and_grad`."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Mapping

import jax
from jax.extend.core import JaxprEqn

from optaxx._dtypes import is_float, shape_of
from optaxx._state.checks import origins
from optaxx._tables import bag_sums
from optaxx._tables.indexed_slices import is_sparse
from optaxx._trees import paths
from optaxx._types import Tree

CAUGHT_UP = origins.Notes[str]()
"""On the stamps that `catch_up` has returned for a batch: the path of their table."""

_IS_DENSE_ON_PURPOSE = contextvars.ContextVar("dense on purpose", default=False)


def require_scaled(grads: Tree, params: Tree, scale: jax.Array, fixed: object = None) -> None:
    """Raises if the gradients were computed in this trace, from nothing that may be the scale.

    A scale that never changes is also given as `fixed`, since a program may write it as a number.
    """
    of_grads = origins.sources(grads)
    if not of_grads.equations or of_grads.meet(origins.sources(scale)):
        return
    of_weights = origins.sources(params)
    starts_here = any(map(_starts_a_backward_pass, of_grads.all_equations()))
    if not starts_here and not of_grads.meet(of_weights):
        return

    # The scale may be an argument of its own, or be in a gradient that was computed elsewhere.
    for key, array in of_grads.inputs.items():
        is_other_float = is_float(array) and key not in of_weights.inputs
        if is_other_float and (math.prod(shape_of(array)) == 1 or not starts_here):
            return
    if any(fixed in origins.numbers_in(equation) for equation in of_grads.all_equations()):
        return
    raise ValueError(
        "The optimizer divides the gradients by its loss scale, but this step's loss was never "
        "multiplied by it. Differentiate optaxx.scale_loss(loss, opt_state)."
    )


def require_caught_up(
    grads: Tree, tables: Mapping[str, jax.Array], stamps: Mapping[str, jax.Array]
) -> None:
    """Raises if the gradients were computed in this trace, from a table that may be behind.

    `catch_up` computes a row from its stamp. So a lookup that follows it has that among its
    sources.
    """
    # The ids of a sparse gradient wait for every lookup, and so say nothing here.
    of_grads = origins.sources([x for x in jax.tree.leaves(grads) if is_float(x)])
    if not of_grads.equations:
        return
    for name, table in tables.items():
        of_stamps = origins.sources(stamps[name])
        old_stamps = of_stamps.shaped_as(stamps[name])
        old_tables = origins.sources(table).shaped_as(table)
        may_be_caught_up = not old_stamps.inputs or of_grads.meet(old_stamps)
        if may_be_caught_up or not of_grads.meet(old_tables):
            continue
        if not of_stamps.equations and name in CAUGHT_UP.all():
            continue  # It may have been called outside this trace.
        raise ValueError(
            f"This step looks rows of {name!r} up before they have had their deferred steps. In "
            "the same jitted step, call params, opt_state = optaxx.catch_up(params, opt_state, "
            "grads), and then take the gradient again, from the new params."
        )


def require_sparse(grads: Tree) -> None:
    """Raises if `lazy` has no sparse gradient, and so would be the plain rule."""
    shown = [leaf for _, leaf in paths.flatten(grads)]
    if _IS_DENSE_ON_PURPOSE.get() or any(x is None or is_sparse(x) for x in shown):
        return
    # In a group of its own, `lazy` may just have no table. But a lookup shows that it has.
    is_a_group = len(paths.flatten(grads, hidden=True)) > len(shown)
    if not any(map(_is_from_a_lookup if is_a_group else is_float, shown)):
        return
    raise ValueError(
        f"lazy got only dense gradients, for {paths.preview(paths.named(grads))}, so it would step "
        "every row. Name the tables in the sparse= of train_step, or take the gradient with "
        "optaxx.sparse_value_and_grad. Let nothing before lazy make it dense, as decay does. If "
        "there is no table here, leave lazy out."
    )


@contextlib.contextmanager
def dense_on_purpose() -> Iterator[None]:
    """In this block `lazy` takes dense gradients, which are made up or are already blocks."""
    token = _IS_DENSE_ON_PURPOSE.set(True)
    try:
        yield
    finally:
        _IS_DENSE_ON_PURPOSE.reset(token)


def _starts_a_backward_pass(equation: JaxprEqn) -> bool:
    """`jax.grad` starts from the number 1, in equations that it names after transposing."""
    return 1 in origins.numbers_in(equation) and "transpose" in str(equation.source_info.name_stack)


def _is_from_a_lookup(gradient: Tree) -> bool:
    for equation in origins.sources(gradient).all_equations():
        adds_rows = equation.primitive.name in ("scatter-add", bag_sums.add.name)
        if adds_rows and shape_of(equation.outvars[0].aval) == shape_of(gradient):
            return True
    return False
