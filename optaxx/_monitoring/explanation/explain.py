"""The public function."""

from __future__ import annotations

import math

import jax
import jax.core
import jax.numpy as jnp
import optax

from optaxx._monitoring.explanation import findings, measuring, watching
from optaxx._monitoring.explanation.findings import LeafFigures
from optaxx._monitoring.explanation.report import Explanation, LeafRow, LinkRow
from optaxx._monitoring.explanation.watching import Link
from optaxx._state import classes, search
from optaxx._state.base import check_state, require_parameters
from optaxx._state.host_memory import on_device
from optaxx._state.wrapping import as_inner
from optaxx._tables.indexed_slices import Leaf
from optaxx._trees import flax_boxes
from optaxx._types import Tree


def explain(
    tx: optax.GradientTransformation | optax.MultiSteps,
    grads: Tree,
    opt_state: Tree,
    params: Tree,
    **extra: object,
) -> Explanation:
    """Runs one update, and reports what each link of the chain did, and what looks wrong.

    It sees our links, stock optax's and your own. It changes nothing, and runs outside `jit`, so it
    holds a second copy of the state, and its first call on a large model can take a minute. Every
    size is a norm.

    A rule's direction points uphill, as the gradient does, until the learning rate turns it. The
    links inside `per_layer` are summed over the layers. Those inside an `accumulate` show only on a
    call that takes a step, and those inside `shard_map` do not show.

    The report has its figures in three lists:

    - `links` has a dictionary for each link, with its `name`, its `depth` in the chain, the `size`
      of its result, the `factor` by which it changed that, and whether it is `downhill`.
    - `leaves` has one for each leaf, with its `path`, the sizes of its unscaled `gradient`, its
      `step` and its `weight`, and `step_to_weight`. `zero` and `not_finite` are shares of the
      gradient's entries, or for a sparse one, of those in its listed rows.
    - `findings` has the sentences on what looks wrong. It is empty for a healthy chain.

    Args:
        tx: The whole optimizer.
        grads: The gradients, dense or sparse, as you would pass them to `tx.update`. Under a loss
            scale, they are those of `scale_loss`.
        opt_state: Its state.
        params: The parameters.
        **extra: Any further keywords of `tx.update`.

    Returns:
        A report that prints as tables, and shows as such in a notebook.
    Raises:
        TypeError: If it is called under `jit`.

    Examples:
        >>> tx, w = optax.chain(optax.clip(1.0), optaxx.scale_by_adam()), {"w": jnp.array([30.0])}
        >>> explain(tx, {"w": jnp.array([4.0])}, tx.init(w), w)
        link             size  factor  points
        gradient            4       -  uphill
        chain               1    0.25  uphill
          optax.clip        1    0.25  uphill
          scale_by_adam     1       1  uphill
        <BLANKLINE>
        leaf  gradient  step  weight  step/weight  zero  not finite
        w            4     1      30       0.0333    0%          0%
        <BLANKLINE>
        The update goes uphill. No link turns its sign. End the chain with a learning rate.
    """
    checked = as_inner("tx", tx)
    check_state(opt_state)
    require_parameters(params)
    arguments = flax_boxes.read_mutable((grads, opt_state, params))
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments)):
        raise TypeError("explain needs real arrays. Call it outside jit, grad and vmap.")
    if flax_boxes.is_of_an_nnx_optimizer(arguments):
        arguments = flax_boxes.unbox(arguments)
    grads, state, params = arguments
    state = on_device(state)

    (updates, new_state), outermost = watching.watch(
        lambda: checked.update(grads, state, params, **extra), grads
    )
    links = [pair for link in outermost for pair in link.walk()]

    gradients, steps, weights = map(watching.float_leaves, (grads, updates, params))
    leaves = {path: _figures(g, steps[path], weights[path]) for path, g in gradients.items()}
    seen = findings.Update(
        links=[link for link, _ in links if not link.inner],
        leaves={path: x for path, x in leaves.items() if _is_trained(path, outermost)},
        slopes={path: x.slope for link in outermost for path, x in link.flows.items()},
        new_state=new_state,
    )

    scales = search.find(state, (classes.LossScaleState, classes.StaticScaleState))
    scale = math.prod(float(found.state.loss_scale) for found in scales)
    size = math.hypot(*(leaf.gradient_size for leaf in leaves.values()))
    name = "gradient" if scale == 1 else "scaled gradient"
    first = LinkRow(name=name, depth=0, size=size, factor=math.nan, downhill=_is_down(size))
    return Explanation(
        links=[first, *(_link_row(link, depth) for link, depth in links)],
        leaves=[_leaf_row(path, leaf, scale) for path, leaf in leaves.items()],
        findings=findings.sentences(seen),
    )


def _figures(gradient: Leaf, step: Leaf, weight: Leaf) -> LeafFigures:
    array = jnp.asarray(weight)
    return LeafFigures(
        weight=array,
        weight_size=measuring.size(array),
        gradient_size=measuring.size(gradient),
        step_size=measuring.size(step),
        entries=measuring.entries(gradient),
        kept_share=measuring.kept_share(array, step),
    )


def _is_trained(path: str, links: list[Link]) -> bool:
    """A frozen leaf is kept from the links inside `train_only`, or goes to one that gives zeros."""
    for link in links:
        if path not in link.flows:
            continue
        is_hidden = link.name == "train_only" and not any(path in x.flows for x in link.inner)
        if is_hidden or link.name in ("frozen", "optax.set_to_zero"):
            return False
        if not _is_trained(path, link.inner):
            return False
    return True


def _is_down(slope: float) -> bool | None:
    return slope < 0 if slope and math.isfinite(slope) else None


def _link_row(link: Link, depth: int) -> LinkRow:
    total = link.total()
    name = f"{link.label}: {link.name}" if link.label else link.name
    downhill = _is_down(total.slope)
    return LinkRow(name=name, depth=depth, size=total.size, factor=total.factor, downhill=downhill)


def _leaf_row(path: str, leaf: LeafFigures, scale: float) -> LeafRow:
    return LeafRow(
        path=path,
        gradient=leaf.gradient_size / scale,
        step=leaf.step_size,
        weight=leaf.weight_size,
        step_to_weight=measuring.ratio(leaf.step_size, leaf.weight_size),
        zero=measuring.ratio(leaf.entries.zero, leaf.entries.total),
        not_finite=measuring.ratio(leaf.entries.not_finite, leaf.entries.total),
    )
