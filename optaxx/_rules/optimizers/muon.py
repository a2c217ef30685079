"""Muon for the matrices, and AdamW for the rest."""

from __future__ import annotations

from typing import cast

import jax
import optax
from jax.typing import DTypeLike

from optaxx._arguments import check_number
from optaxx._dtypes import is_float, shape_of
from optaxx._groups.partition import partition
from optaxx._rules.adam import scale_by_adam
from optaxx._rules.decay import decays
from optaxx._rules.learning_rate import scale_by_learning_rate
from optaxx._rules.muon import STANDARD, Coefficients, scale_by_muon
from optaxx._state.wrapping import Update, as_inner, transformation
from optaxx._tables.arithmetic import scaled
from optaxx._trees import masks, paths
from optaxx._trees.leaves import Leaves
from optaxx._trees.masks import Mask
from optaxx._trees.matrices import DimensionNumbers, axes_of, refuse_unnamed_stacks
from optaxx._types import Scalar, T, Tree


def muon(
    learning_rate: optax.ScalarOrSchedule,
    ns_coeffs: Coefficients = STANDARD,
    ns_steps: int | jax.Array = 5,
    beta: Scalar = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: Scalar = 0.9,
    adam_b2: Scalar = 0.999,
    adam_eps_root: Scalar = 0.0,
    adam_weight_decay: optax.ScalarOrSchedule = 0.0,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: DimensionNumbers = None,
    consistent_rms: Scalar | None = None,
    matrices: Mask = None,
    stacked: Mask = None,
    l2_decay: optax.ScalarOrSchedule = 0.0,
    l1_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
    ns_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Muon for the matrices and AdamW for the rest, with optax's arguments and defaults.

    On a mesh, each matrix is computed on one device. Like `optax.contrib.muon`, it takes every leaf
    with two axes for a matrix. Muon's authors advise AdamW for embeddings and the output layer, so
    leave those out with `matrices`. `summary` shows each leaf's rule, and `metrics` the two rates
    as `learning_rate/muon` and `learning_rate/rest`.

    An expert that has never had a gradient takes no step. One that once had a gradient goes on
    stepping along its momentum, and those steps do not shrink until that has decayed to the size of
    `eps`. To give `beta` a schedule, use `optax.inject_hyperparams`.

    On automatic mesh axes, leaves of one shape are taken to be split alike, and not between their
    layers. Otherwise the result is right, but the compiler may move a whole stack. There, a few
    replicated matrices also take room for one result from every device. Inside `shard_map`, a leaf
    that is split raises.

    On a CPU, a wide or tall matrix takes a shorter form of the iteration, whose step is within 0.5%
    of optax's. The step needs about 1.7 times optax's scratch memory there.

    Paper: Jordan et al., [Muon](https://kellerjordan.github.io/posts/muon/), 2024.

    Args:
        learning_rate: A rate or a schedule.
        ns_coeffs: As in `scale_by_muon`.
        ns_steps: As in `scale_by_muon`.
        beta: The rate of Muon's momentum.
        eps: Keeps both rules' denominators above zero.
        weight_decay: Decoupled decay of the matrices. It may be a schedule.
        weight_decay_mask: The matrices that get that decay, in place of `mask`.
        mu_dtype: The first moments' dtype, if it is not `state_dtype`.
        nesterov: Whether both rules' first moments look one step ahead. So by default the rest
            gets AdamW with Nesterov's momentum, as in optax.
        adaptive: As in `scale_by_muon`.
        preconditioning: As in `scale_by_muon`.
        adam_b1: The rate of Adam's first moment.
        adam_b2: The rate of Adam's second moment.
        adam_eps_root: Added to Adam's second moment, under the root.
        adam_weight_decay: Decoupled decay of the other leaves.
        adam_learning_rate: Their rate or schedule, if it is not `learning_rate`.
        muon_weight_dimension_numbers: As `weight_dimension_numbers` in `scale_by_muon`. A leaf
            whose entry is `None` gets AdamW.
        consistent_rms: The root mean square for a matrix's direction, such as AdamW's 0.2. By
            default the direction is multiplied by `sqrt(max(1, outputs / inputs))`.
        matrices: The leaves that Muon steps. A vector among them, or a stack of vectors, still gets
            AdamW.
        stacked: The leaves whose first axes count layers or experts. Their last two are a matrix.
        l2_decay: L2 regularisation, added to the gradient.
        l1_decay: L1 regularisation, added to the gradient.
        mask: The leaves that decay; all by default.
        state_dtype: The state's dtype. bfloat16 and int8 are rounded stochastically.
        ns_dtype: As in `scale_by_muon`.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range, or `matrices` selects a leaf of three or more
            axes that is neither stacked nor has dimension numbers. In `init`, also if a leaf looks
            like a stack of matrices and no argument says what it is, or if a bias or an attention
            layer's heads would be taken for a matrix.

    Examples:
        >>> w = {"embedding": jnp.ones((8, 4)), "layers": jnp.ones((3, 4, 4))}
        >>> optaxx.summary(muon(0.02, matrices="layers", stacked="layers"), w)
        path       shape           update  decays  pruned  state  rule
        embedding  float32[8,4]    dense   no      -       256 B  Adam
        layers     float32[3,4,4]  dense   no      -       192 B  Muon
        total                                              484 B
    """
    numbers = muon_weight_dimension_numbers
    matrices = masks.check("matrices", matrices)
    stacked = masks.check("stacked", stacked)
    if consistent_rms is not None:
        consistent_rms = check_number("consistent_rms", consistent_rms, at_least=0)

    def members(tree: Tree) -> dict[str, list[int]]:
        """Returns the places of each rule's leaves."""
        leaves = Leaves(tree)
        is_matrix = [axes is not None for axes in axes_of(leaves, numbers, stacked, matrices)]
        if matrices is not None:
            chosen = leaves.selected(matrices, "matrices")
            for i, x in enumerate(leaves):
                # `scale_by_muon` will refuse such a leaf by its name, if the mask chooses it.
                has_too_many_axes = numbers is None and len(shape_of(x)) > 2
                is_matrix[i] = chosen[i] and (is_matrix[i] or has_too_many_axes)

        flags = iter(is_matrix)
        places = {"muon": [], "rest": []}
        for place, (_, x) in enumerate(paths.flatten(tree)):
            places["muon" if is_float(x) and next(flags) else "rest"].append(place)
        return places

    def by_shape(updates: T, params: Tree) -> T:
        leaves = Leaves(updates, params)
        out = []
        for x, axes in zip(leaves, filter(None, axes_of(leaves, numbers, stacked)), strict=True):
            _, inputs, outputs = axes.sizes(x.shape)
            if consistent_rms is None:
                out.append(scaled(x, max(1, outputs / max(inputs, 1)) ** 0.5))
            else:
                out.append(scaled(x, max(inputs, outputs) ** 0.5 * consistent_rms))
        return leaves.replace(out)

    before, rest_decay = decays(adam_weight_decay, l2_decay, l1_decay, mask)
    _, own_decay = decays(
        weight_decay, 0, 0, mask if weight_decay_mask is None else weight_decay_mask
    )
    rule = scale_by_muon(
        ns_coeffs,
        ns_steps,
        beta,
        eps,
        mu_dtype,
        nesterov=nesterov,
        adaptive=adaptive,
        preconditioning=preconditioning,
        weight_dimension_numbers=numbers,
        stacked=stacked,
        ns_dtype=ns_dtype,
        state_dtype=state_dtype,
    )
    adam = scale_by_adam(
        adam_b1, adam_b2, eps, adam_eps_root, mu_dtype, nesterov=nesterov, state_dtype=state_dtype
    )
    rest_rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    chains = {  # The labels are saved with the state.
        "muon": (
            before,
            rule,
            optax.stateless(by_shape),
            own_decay,
            scale_by_learning_rate(learning_rate),
        ),
        "rest": (before, adam, rest_decay, scale_by_learning_rate(rest_rate)),
    }
    rules = {label: as_inner(label, optax.chain(*links)) for label, links in chains.items()}
    both = as_inner("muon", partition(rules, members))

    def init(params: Tree) -> Tree:
        if matrices is None and numbers is None:
            refuse_unnamed_stacks(Leaves(params), stacked)
        return both.init(params)

    return transformation(init, cast(Update[Tree], both.update), "muon")
