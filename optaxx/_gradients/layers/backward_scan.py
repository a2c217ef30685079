"""Running a scan again, so that it measures or steps each layer's gradient and keeps none."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from optaxx._gradients import interpreter
from optaxx._gradients.interpreter import Node, values_of
from optaxx._gradients.layers.gradient_scans import Source, traced_back
from optaxx._gradients.layers.shares import Held, Share
from optaxx._groups.stack import layer_of
from optaxx._tables.arithmetic import scaled
from optaxx._trees import norms

_Carry = tuple[list[jax.Array], list[Held]]  # The model's, and ours.
_Stacked = tuple[list[jax.Array], jax.Array]  # The model's, and the squared norm of a layer.


class Clip(NamedTuple):
    """What the norm of the whole gradient has decided."""

    factor: jax.Array
    is_finite: jax.Array


class Result(NamedTuple):
    outputs: list[Node]  # Those of the scan as it was.
    square: jax.Array  # The squared norm of the gradients that it gave.
    shares: list[Share]  # Those that it stepped, each with its new arrays.


class LayerScan(NamedTuple):
    """A scan, forward or backward, that is as long as a stack."""

    number: int
    eqn: JaxprEqn
    operands: list[Node]
    names: Mapping[Node, str]  # Of the stacked weights.
    sources: Mapping[str, Source]  # Of the gradients that this scan gives.

    def run(self, shares: Sequence[Share] = (), clip: Clip | None = None) -> Result:
        """Runs the scan, and steps each layer of its own shares as soon as it has its gradient."""
        shares = [share for share in shares if share.scan == self.number]
        scan = interpreter.Scan(self.eqn, self.operands)
        carry_count = len(scan.first_carry)

        # A round casts its own layer of the weights, so that no cast of a whole stack is stored.
        ways = {}
        stacks = dict(enumerate(values_of(scan.scanned)))
        for place, operand in enumerate(scan.scanned):
            origin, way = traced_back(operand)
            if origin in self.names:
                ways[place] = self.names[origin], way
                stacks[place] = origin.value

        def one_round(
            carry: _Carry, xs: tuple[jax.Array, dict[int, jax.Array]]
        ) -> tuple[_Carry, _Stacked]:
            model_carry, all_held = carry
            layer, slices = xs
            # Weights that are being stepped are read from the carry, or XLA would keep the old.
            carried = {}
            for held in all_held:
                carried |= held.weights
            for place, (name, way) in ways.items():
                weight = layer_of(carried[name], layer) if name in carried else slices[place]
                slices[place] = way.for_one_layer(weight)

            inputs = [Node(slices[place]) for place in range(len(slices))]
            out = values_of(scan.round(list(map(Node, model_carry)), inputs, interpreter.plainly))
            gradients = {}
            for name, source in self.sources.items():
                gradients[name] = source.way.for_one_layer(out[source.output])
            square = jnp.asarray(sum(norms.sums_of_squares(gradients.values()), 0.0))

            if shares:
                all_held = _stepped(shares, layer, gradients, all_held, clip)
            return (out[:carry_count], all_held), (out[carry_count:], square)

        start = values_of(scan.first_carry), [share.held for share in shares]
        layers = jnp.arange(scan.options["length"], dtype=jnp.int32)
        (carry, held), (ys, squares) = jax.lax.scan(
            one_round, start, (layers, stacks), **scan.options
        )
        outputs = [Node(x, self.eqn, self.operands, i) for i, x in enumerate([*carry, *ys])]
        stepped = [share._replace(held=own) for share, own in zip(shares, held, strict=True)]
        return Result(outputs, squares.sum(), stepped)


def _stepped(
    shares: Sequence[Share],
    layer: jax.Array,
    gradients: dict[str, jax.Array],
    all_held: list[Held],
    clip: Clip | None,
) -> list[Held]:
    def step(old: list[Held]) -> list[Held]:
        clipped = gradients
        if clip is not None:
            clipped = {name: scaled(g, clip.factor) for name, g in gradients.items()}
        return [share.step(layer, clipped, own) for share, own in zip(shares, old, strict=True)]

    # Even with no clip this is a `cond`, which makes XLA finish reading the layer before it writes
    # any of it. Otherwise a CPU copies all the state in every round.
    takes_step = layer >= 0 if clip is None else clip.is_finite
    pairs = list(zip(shares, all_held, strict=True))
    old = [share.read(layer, held) for share, held in pairs]
    new = jax.lax.cond(takes_step, step, lambda old: old, old)
    return [share.write(layer, held, own) for (share, held), own in zip(pairs, new, strict=True)]
