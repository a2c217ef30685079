"""Adagrad, with a sum for each weight or for each row."""

from __future__ import annotations

import jax
import optax
from jax.typing import DTypeLike

from optaxx._arguments import check_boolean, check_choice, check_epsilon, check_number
from optaxx._dtypes import abs_square, like, root
from optaxx._precision.storage.formats import Slot
from optaxx._rules.elementwise import Step, elementwise
from optaxx._rules.resting import on_listed_rows
from optaxx._state.classes import AdagradState
from optaxx._trees import masks
from optaxx._trees.masks import Mask
from optaxx._types import Scalar


def scale_by_adagrad(
    initial_accumulator_value: Scalar = 0.1,
    eps: Scalar = 1e-7,
    *,
    eps_placement: str = "moment",
    row_wise: bool = False,
    stacked: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adagrad's direction. Chain it with a learning rate.

    ```
    sum += g**2                                   row_wise: mean(g**2) over the row

    "moment"       direction = g / sqrt(sum + eps)      optax
    "denominator"  direction = g / (sqrt(sum) + eps)    PyTorch, FBGEMM
    ```

    A row with no gradient keeps its sum and does not move. So a sparse gradient gives a sparse
    direction, and exactly the dense result, without `lazy`. This is `optax.scale_by_rss`, in
    float32 or wider.

    Paper: Duchi et al., [Adaptive Subgradient Methods](https://jmlr.org/papers/v12/duchi11a.html),
    2011.

    Args:
        initial_accumulator_value: The sum at the start. PyTorch and FBGEMM start at 0.
        eps: Keeps the denominator above zero.
        eps_placement: One of the two above.
        row_wise: Keep one sum for each row of a leaf with two or more axes, as FBGEMM does.
            Vectors still get one for each entry.
        stacked: The leaves whose first axis counts tables. With `row_wise`, each row of each of
            those tables has its own sum.
        state_dtype: The sums' dtype. bfloat16 and int8 are rounded stochastically.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range, or is a half-precision array.

    Examples:
        >>> tx, g = scale_by_adagrad(0.0, row_wise=True), jnp.array([[1.0, 7.0]])
        >>> print(tx.update(g, tx.init(g))[0].round(4))
        [[0.2 1.4]]
    """
    start = check_number("initial_accumulator_value", initial_accumulator_value, at_least=0)
    eps = check_epsilon(eps)
    place = check_choice("eps_placement", eps_placement, ("moment", "denominator"))

    def direction(step: Step) -> jax.Array:
        (total,) = step.new
        if place == "moment":
            return step.gradient / root(total + like(eps, total))
        return step.gradient / (root(total) + like(eps, total))

    slot = Slot(
        lambda total, g: total + abs_square(g),
        grows=True,
        start=start,
        by_row=check_boolean("row_wise", row_wise),
    )
    slots = {"sum_of_squares": slot}
    stacked = masks.check("stacked", stacked)
    return elementwise(
        AdagradState,
        slots,
        lambda t: direction,
        state_dtype,
        on_sparse=on_listed_rows,
        stacked=stacked,
    )
