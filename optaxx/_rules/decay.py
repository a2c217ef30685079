"""Weight decay."""

import jax
import jax.numpy as jnp
import optax

from optaxx._foundations import checks, masks
from optaxx._foundations.dtypes import finite_part, widen
from optaxx._foundations.leaves import Leaves
from optaxx._foundations.masks import Mask
from optaxx._foundations.slices import Leaf, map_values, scaled
from optaxx._foundations.types import Scalar
from optaxx._rules.stateless import stateless


def add_decay(
    l2: Scalar = 0.0, l1: Scalar = 0.0, *, mask: Mask = None
) -> optax.GradientTransformationExtraArgs:
    """Adds `l2*weights + l1*sign(weights)`.

    Before a rule this is regularisation; between the rule and the learning rate it is
    decoupled decay (Loshchilov and Hutter, 2019). Decay reaches every row, so a sparse
    leaf that decays becomes dense: use `lazy` to decay only the touched rows.

    Args:
        l2: The coefficient of the weights.
        l1: The coefficient of their signs.
        mask: The leaves that decay; all by default.

    Raises:
        ValueError: If a coefficient is negative, or `update` gets no parameters.

    Examples:
        >>> tx, w = add_decay(l2=0.5, l1=0.25), jnp.array([2.0, -4.0, 0.0])
        >>> print(tx.update(jnp.zeros(3), tx.init(w), w)[0])
        [ 1.25 -2.25  0.  ]
    """
    l2, l1 = checks.number("l2", l2, at_least=0), checks.number("l1", l1, at_least=0)
    mask = masks.check("mask", mask)

    def decayed(x: Leaf, weight: jax.Array) -> Leaf:
        if not checks.is_zero(l2):
            x = x + scaled(finite_part(weight), l2)
        if not checks.is_zero(l1):
            x = x + scaled(jnp.sign(weight), l1)
        return x

    def apply(leaves: Leaves) -> list[Leaf]:
        wide = [map_values(widen, x) for x in leaves]
        if checks.is_zero(l2) and checks.is_zero(l1):
            return wide
        triples = zip(wide, leaves.weights("Decay"), leaves.selected(mask), strict=True)
        return [decayed(x, weight) if chosen else x for x, weight, chosen in triples]

    return stateless(apply, mask)
