"""What each backward scan is to step: some weights of a stack, and the state that goes with them.

Mostly one scan gives all the gradients of a stack. But an encoder and a decoder of the same depth
are one stack to `per_layer`, and two scans. Each scan then calls the rule with zeros for the
other's gradients, and keeps only its own results. That is right if none of those depends on the
other's gradients, which the rule's program shows.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import JaxprEqn

from optaxx._backends import dataflow, meshes
from optaxx._gradients.layers.gradient_scans import Source, cannot_step
from optaxx._groups.stack import Arrays, Stack, layer_of
from optaxx._trees import paths
from optaxx._trees.leaves import Leaves
from optaxx._types import Tree


class Held(NamedTuple):
    """The stacks that a scan carries and changes, or one layer of them."""

    weights: dict[str, jax.Array]
    arrays: Arrays


class Share(NamedTuple):
    """One scan's part of one stack."""

    scan: int
    stack: Stack
    params: Leaves  # All the stack's weights.
    held: Held

    def read(self, layer: jax.Array, held: Held) -> Held:
        """Returns one layer of each stack, and the counts as they are."""
        arrays = {}
        for place, array in held.arrays.items():
            arrays[place] = array if place in self.stack.shared else layer_of(array, layer)
        return Held(layer_of(held.weights, layer), arrays)

    def write(self, layer: jax.Array, held: Held, new: Held) -> Held:
        """Returns the stacks with one layer replaced."""
        weights = {}
        for name, stack in held.weights.items():
            weights[name] = _with_layer(stack, layer, new.weights[name])
        arrays = dict(new.arrays)
        for place, stack in held.arrays.items():
            if place not in self.stack.shared:
                arrays[place] = _with_layer(stack, layer, new.arrays[place])
        return Held(weights, arrays)

    def step(self, layer: jax.Array, gradients: Mapping[str, jax.Array], old: Held) -> Held:
        """Steps the layer that `read` gave. A weight that has none of the gradients gets zeros."""
        # The rule sees the other scans' leaves too, though nothing that is kept depends on them.
        weights = layer_of(_by_name(self.params), layer) | old.weights
        layered = layer_of(self.stack.layered, layer) | old.arrays
        grads = []
        for name in self.params.names:
            is_given = name in old.weights and name in gradients
            grads.append(gradients[name] if is_given else jnp.zeros_like(weights[name]))

        updates, arrays = self.stack.step(
            layer,
            self.params.replace(grads),
            self.params.replace(weights[name] for name in self.params.names),
            layered,
        )

        moves = dict(zip(self.params.names, self.params.matching(updates), strict=True))
        moved = {}
        for name, weight in old.weights.items():
            moved[name] = jnp.asarray(optax.apply_updates(weight, moves[name]))
        return Held(moved, {place: arrays[place] for place in old.arrays})


def divide(stack: Stack, params: Leaves, sources: Mapping[str, Source | None]) -> list[Share]:
    """Returns the share of each scan that gives gradients of this stack."""
    scan_of: dict[str, int] = {}
    for name in params.names:
        source = sources[name]
        if source is not None:
            scan_of[name] = source.scan
    if not scan_of:
        raise cannot_step(params.names[0], "the loss has no gradient for any leaf of its stack")
    scans = sorted(set(scan_of.values()))
    for name in params.names:
        scan_of.setdefault(name, scans[0])  # Those that have no gradient.

    arrays = stack.layered | stack.shared
    owners = dict.fromkeys(arrays, scans[0])
    if len(scans) > 1:
        owners |= _owners(stack, params, scan_of)

    shares = []
    for scan in scans:
        weights = {name: x for name, x in _by_name(params).items() if scan_of[name] == scan}
        own_arrays = {place: x for place, x in arrays.items() if owners[place] == scan}
        shares.append(Share(scan, stack, params, Held(weights, own_arrays)))
    return shares


class _Needs(NamedTuple):
    """The leaves whose gradients, and whose weights, a value is computed from."""

    gradients: frozenset[str] = frozenset()
    weights: frozenset[str] = frozenset()


def _owners(stack: Stack, params: Leaves, scan_of: Mapping[str, int]) -> dict[int, int]:
    """Returns the scan that is to compute each array that depends on some leaf."""

    def step(grads: list[jax.Array], weights: list[jax.Array], layered: Arrays) -> Tree:
        inputs = layer_of((params.replace(grads), params.replace(weights), layered), 0)
        updates, arrays = stack.step(jnp.int32(0), *inputs)
        return params.matching(updates), arrays

    jaxpr = jax.make_jaxpr(step)(params.arrays(), params.arrays(), stack.layered).jaxpr
    inputs = [_Needs(gradients=frozenset([name])) for name in params.names]
    inputs += [_Needs(weights=frozenset([name])) for name in params.names]
    inputs += [_Needs()] * len(stack.layered)
    results = dataflow.follow(jaxpr, inputs, lambda _: _Needs(), _joined)

    def owner(names: frozenset[str]) -> int:
        if len({scan_of[name] for name in names}) > 1:
            raise ValueError(
                f"The rule steps {paths.preview(sorted(names))} together, as a clip does. But they "
                "are in different scans, so their gradients are never held at once. Make each "
                'scan a stack of its own: per_layer(tx, "encoder", rest=per_layer(tx, "decoder")).'
            )
        return scan_of[min(names)]

    for name, needs in zip(params.names, results, strict=False):
        owner(needs.gradients | {name})
    owners = {}
    for place, needs in enumerate(results[len(params.names) :]):
        if needs.gradients:
            owners[place] = owner(needs.gradients)
        elif needs.weights:  # The old weights are there for any scan to read.
            owners[place] = scan_of[min(needs.weights)]
    return owners


def _joined(_: JaxprEqn, operands: list[_Needs]) -> _Needs:
    gradients = frozenset().union(*(needs.gradients for needs in operands))
    weights = frozenset().union(*(needs.weights for needs in operands))
    return _Needs(gradients, weights)


def _by_name(params: Leaves) -> dict[str, jax.Array]:
    return dict(zip(params.names, params.arrays(), strict=True))


def _with_layer(stack: jax.Array, layer: jax.Array, new: jax.Array) -> jax.Array:
    new = meshes.reshard(new, meshes.spec_of(stack)[1:], meshes.mesh_of(stack))
    return jax.lax.dynamic_update_index_in_dim(stack, new, layer, 0)
