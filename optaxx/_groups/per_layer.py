"""Stepping each layer of a scanned model as a model of its own."""

from __future__ import annotations

import functools
from typing import cast

import optax

from optaxx._dtypes import is_float, shape_of
from optaxx._groups.partition import partition
from optaxx._groups.stack import by_layer
from optaxx._precision.storage import formats
from optaxx._state import search
from optaxx._state.traits import Does
from optaxx._state.wrapping import Inner, Update, as_inner, transformation
from optaxx._trees import masks, paths
from optaxx._trees.masks import Mask
from optaxx._types import Tree

_REST = "rest"
"""The label of the leaves that are not stacked. Labels are saved with the state."""


def per_layer(
    inner: optax.GradientTransformation,
    stacked: Mask,
    *,
    rest: optax.GradientTransformation | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Steps each layer of the stacked leaves as if it were a model of its own.

    `inner` sees one layer at a time, without the layers' axis. So any rule treats a stack of
    matrices as separate matrices, and needs no `stacked=`. A clip in there sees one layer too.
    A layer is made of the stacked leaves that have the same number of layers.

    What must decide for the whole model raises in there: a loss scale, an overflow check, or
    `accumulate`. A rule that draws noise gets a key for each layer if its key is from
    `jax.random.key`, but with an old-style `PRNGKey` all the layers share their noise.

    If the rule mixes leaves that are in different scans, give each scan a stack of its own, as in
    `per_layer(rule, "encoder", rest=per_layer(rule, "decoder"))`.

    Args:
        inner: A whole optimizer, ours or stock optax. It gets gradients in float32 or wider.
        stacked: The leaves whose first axis counts layers, as under `scan`.
        rest: The optimizer of the other leaves, which are stepped together. By default it is
            `inner`. It may be another `per_layer`.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: In `init`, if the mask selects no leaf. Also if `inner` holds something that
            must see the whole model, such as a loss scale, an overflow check or `accumulate`.

    Examples:
        >>> w = {"layers": jnp.array([[3.0, 4.0], [0.3, 0.4]])}
        >>> tx = per_layer(optax.clip_by_global_norm(1.0), "layers")
        >>> print(tx.update(w, tx.init(w), w)[0]["layers"].ravel())
        [0.6 0.8 0.3 0.4]
    """
    for_layers = as_inner("inner", inner)
    for_rest = for_layers if rest is None else as_inner("rest", rest)
    if stacked is None:
        raise ValueError("stacked must select the leaves that have an axis for layers, got None.")
    stacked = masks.check("stacked", stacked)
    wide_rest = transformation(
        functools.partial(formats.init_wide, for_rest.init), cast(Update[Tree], for_rest.update)
    )

    def by_label(tree: Tree) -> tuple[Inner, list[str]]:
        places = _members(stacked, tree)
        transforms = dict.fromkeys(places, as_inner("inner", by_layer(for_layers)))
        transforms[_REST] = as_inner("rest", wide_rest)
        return as_inner("per_layer", partition(transforms, lambda _: places)), list(places)

    def init(params: Tree) -> Tree:
        tx, _ = by_label(params)
        state = tx.init(params)
        _refuse_partial_guards(state)
        return state

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra: object
    ) -> tuple[Tree, Tree]:
        tx, labels = by_label(updates if params is None else params)
        _require_labels(state, labels)
        return tx.update(updates, state, params, **extra)

    return transformation(init, update, "per_layer")


def _members(stacked: Mask, tree: Tree) -> dict[str, list[int]]:
    """Returns the places of the leaves of each stack, and of the rest, by their labels."""
    leaves = paths.flatten(tree)
    by_depth: dict[int, list[int]] = {}
    others = []
    for place, is_stacked in enumerate(masks.select("stacked", stacked, tree)):
        path, leaf = leaves[place]
        if not is_stacked or not is_float(leaf):
            others.append(place)
        elif shape_of(leaf)[:1] in ((), (0,)):
            raise ValueError(f"stacked selects {paths.dotted(path)!r}, which has no layers.")
        else:
            by_depth.setdefault(shape_of(leaf)[0], []).append(place)

    names = [paths.dotted(path) for path, leaf in leaves if is_float(leaf)]
    if names and not by_depth:
        raise ValueError(f"stacked selects none of {paths.preview(names)}.")
    first, *further = by_depth.values() or [[]]
    found = {"layers": first}
    for number, places in enumerate(further, 2):
        found[f"layers{number}"] = places
    return found | {_REST: others}


def _require_labels(state: Tree, labels: list[str]) -> None:
    """Raises unless a state is that of `per_layer`, with these stacks."""
    if not isinstance(state, optax.PartitionState) or set(state.inner_states) != set(labels):
        raise ValueError(
            f"The state is not that of per_layer for these {len(labels) - 1} stacks of layers. If "
            "the model or the optimizer has changed, import_state with strict=False fits it."
        )


def _refuse_partial_guards(state: Tree) -> None:
    """Checks the rest. A stack bans these for itself."""
    for found in search.find(state):
        if search.traits_of(found.state).does & (Does.SKIPS | Does.SCALES_LOSS):
            raise ValueError(
                f"In rest, {type(found.state).__name__} would not see the layers, but it must "
                "decide for the whole model. Put it outside per_layer."
            )
