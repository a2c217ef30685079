"""Muon."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from optaxx._arguments import check_choice, check_decay_rate, check_epsilon, check_integer
from optaxx._backends import meshes
from optaxx._backends.whole_matrices import MatrixAxes, map_matrices
from optaxx._dtypes import shape_of
from optaxx._rules import moments
from optaxx._rules.elementwise import elementwise
from optaxx._rules.newton_schulz import PRECONDITIONINGS, NewtonSchulz
from optaxx._state.classes import MuonState
from optaxx._state.wrapping import as_inner, transformation
from optaxx._trees import masks, matrices, stacked_layers
from optaxx._trees.leaves import Leaves
from optaxx._trees.masks import Mask
from optaxx._trees.matrices import DimensionNumbers
from optaxx._types import Scalar, Tree

Coefficients: TypeAlias = Sequence[Scalar] | Sequence[Sequence[Scalar]] | jax.Array | str

STANDARD = 3.4445, -4.7750, 2.0315
_PRESETS = {
    "standard": STANDARD,
    "dion": (  # Ahn et al., 2025.
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}


def scale_by_muon(
    ns_coeffs: Coefficients = STANDARD,
    ns_steps: int | jax.Array = 5,
    beta: Scalar = 0.95,
    eps: Scalar = 1e-8,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    weight_dimension_numbers: DimensionNumbers = None,
    stacked: Mask = None,
    state_dtype: DTypeLike | None = None,
    ns_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Muon's direction: momentum, with its singular values taken to about 1.

    ```
    m = beta*m + (1 - beta)*g
    X = m / norm(m)
    X = a*X + (b*R + c*R@R) @ X,  where R = X @ X.T,  ns_steps times
    ```

    This is `optax.contrib.scale_by_muon`, in float32 or wider. On a mesh, each matrix is computed
    on one device. Every leaf must hold matrices. For a whole model, use `muon`.

    Paper: Jordan et al., [Muon](https://kellerjordan.github.io/posts/muon/), 2024.

    Args:
        ns_coeffs: `(a, b, c)`, or one of those for each step, or `"standard"` or `"dion"`.
        ns_steps: The number of steps. With coefficients for each step, it is only their limit.
        beta: The momentum's rate, in [0, 1).
        eps: Added to the norm.
        mu_dtype: The momentum's dtype, if it is not `state_dtype`.
        nesterov: Whether the momentum looks one step ahead.
        adaptive: Whether to multiply the direction by its inner product with the momentum.
        preconditioning: How the momentum is scaled: `"frobenius"`, `"spectral"`, `"aol"` or
            `"schatten"`, as in optax.
        weight_dimension_numbers: An `optax.contrib.MuonDimensionNumbers`, a tree of them, or a
            function that gives one. They name all of a leaf's axes, the stacked ones too.
        stacked: The leaves whose last two axes are a matrix, and whose others count layers or
            experts.
        state_dtype: The momentum's dtype. bfloat16 and int8 are rounded stochastically.
        ns_dtype: The dtype of the iteration's matrix products, if it is not the momentum's wide
            one. PyTorch's is bfloat16.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range, a leaf holds no matrix, or a leaf is split
            inside `shard_map`.

    Examples:
        >>> tx, g = scale_by_muon(), jnp.diag(jnp.array([100.0, 1.0]))
        >>> print(tx.update(g, tx.init(g))[0].diagonal().round(1))
        [0.7 0.7]
    """
    beta = check_decay_rate("beta", beta)
    eps = check_epsilon(eps)
    check_choice("preconditioning", preconditioning, PRECONDITIONINGS)
    iteration = NewtonSchulz(
        *_steps(ns_coeffs, ns_steps), eps, preconditioning, _products(ns_dtype)
    )
    stacked = masks.check("stacked", stacked)
    rule = elementwise(
        MuonState,
        {"mu": moments.mean(beta)},
        lambda t: moments.corrected_mean(beta, t, nesterov=nesterov),
        state_dtype,
        settings=lambda: {"beta": jnp.array(beta, jnp.float32)},
        mu_dtype=mu_dtype,
    )
    momentum = as_inner("momentum", rule)

    def axes_of(leaves: Leaves) -> list[MatrixAxes]:
        found = matrices.axes_of(leaves, weight_dimension_numbers, stacked)
        for name, x, axes in zip(leaves.names, leaves, found, strict=True):
            if axes is None:
                raise ValueError(
                    f"Muon steps matrices, but {name!r} has shape {shape_of(x)}. Say which axes "
                    "they are, with stacked= or dimension numbers, or give it another rule."
                )
        return [*filter(None, found)]

    def init(params: Tree) -> Tree:
        leaves = Leaves(params)
        axes_of(leaves)
        for name, x in zip(leaves.names, leaves, strict=True):
            if weight_dimension_numbers is None:
                matrices.require_matrix(name, shape_of(x))
        return momentum.init(params)

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra: object
    ) -> tuple[Tree, Tree]:
        out, state = momentum.update(updates, state, params)
        leaves = Leaves(out, params)
        means = leaves.arrays()
        axes = axes_of(leaves)
        for name, x in zip(leaves.names, means, strict=True):
            if meshes.shard_axes(x):
                raise ValueError(
                    f"Inside shard_map, {name!r} is split, and nothing says along which axis. Muon "
                    "needs whole matrices, so update outside shard_map."
                )
        wide_axes = [_wide(own, x.shape) for own, x in zip(axes, means, strict=True)]
        steps = map_matrices(iteration, means, tuple(wide_axes))
        if adaptive:
            for i, by_layer in enumerate(stacked_layers.selected(leaves, stacked)):
                summed_axes = axes[i].rows + axes[i].columns if by_layer else None
                inner_product = (means[i].conj() * steps[i]).sum(summed_axes, keepdims=True)
                steps[i] = inner_product * steps[i]
        return leaves.replace(steps), state

    return transformation(init, update, "scale_by_muon")


def _steps(
    coefficients: Coefficients, steps: int | jax.Array
) -> tuple[jax.Array | np.ndarray, jax.Array | None]:
    """Returns the first two fields of `NewtonSchulz`."""
    if isinstance(coefficients, str):
        coefficients = _PRESETS[check_choice("ns_coeffs", coefficients, tuple(_PRESETS))]
    may_be_traced = any(isinstance(x, jax.Array) for x in jax.tree.leaves(coefficients))
    xp = jnp if may_be_traced else np
    table = xp.asarray(coefficients, float)
    steps = check_integer("ns_steps", steps, at_least=0)
    if table.shape[-1:] != (3,) or table.ndim > 2:
        raise ValueError(f"ns_coeffs must have shape (3,) or (steps, 3), got {table.shape}.")

    if table.ndim == 2:
        if not isinstance(steps, jax.Array) and len(table) > steps:
            raise ValueError(f"ns_coeffs has {len(table)} steps, but ns_steps is only {steps}.")
        return table, None
    if isinstance(steps, jax.Array):
        return table[None], steps
    return xp.tile(table, (steps, 1)), None


def _products(ns_dtype: DTypeLike | None) -> np.dtype | None:
    if ns_dtype is None:
        return None
    for name in "bfloat16", "float16", "float32", "float64":
        if jnp.dtype(name) == ns_dtype:
            return jax.dtypes.canonicalize_dtype(name)
    raise ValueError(f"ns_dtype must be bfloat16, float16, float32 or float64, got {ns_dtype!r}.")


def _wide(axes: MatrixAxes, shape: Sequence[int]) -> MatrixAxes:
    """Returns the axes, swapped if that leaves no more rows than columns."""
    if len(shape) == 2:  # Like optax, this ignores a plain matrix's dimension numbers.
        axes = MatrixAxes((), (0,), (1,))
    _, rows, columns = axes.sizes(shape)
    if rows > columns:
        return MatrixAxes(axes.batch, axes.columns, axes.rows)
    return axes
