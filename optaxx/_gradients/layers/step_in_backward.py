"""A train step that never holds more than one layer's gradient.

It traces the loss and its gradient, and runs that program again. Each backward scan is rebuilt to
step a layer where it would have stored that layer's gradient. The other leaves are stepped last.

With a clip, no layer can be stepped until all have been measured. So the scans first only measure,
and then run a second time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import JaxprEqn

from optaxx._arguments import check_number
from optaxx._gradients import interpreter
from optaxx._gradients.interpreter import Node
from optaxx._gradients.layers import gradient_scans, shares
from optaxx._gradients.layers.backward_scan import Clip, LayerScan, Result
from optaxx._gradients.layers.shares import Share
from optaxx._groups.per_layer import REST, PerLayer, members, require_labels
from optaxx._groups.stack import Stack, require_depth
from optaxx._precision.guards.skipping import Measured, update_unless
from optaxx._rules.clipping import clip_factor
from optaxx._state.classes import StackState
from optaxx._state.wrapping import Inner
from optaxx._tables.arithmetic import scaled
from optaxx._tables.indexed_slices import Leaf
from optaxx._trees import flax_boxes, masks, norms
from optaxx._trees.leaves import Leaves
from optaxx._types import Scalar, Tree

Params = TypeVar("Params")
Rest = ParamSpec("Rest")
Value = TypeVar("Value")
_ValueAndGrad = Callable[[list[jax.Array]], tuple[Tree, list[jax.Array]]]


def step_in_backward(
    fun: Callable[Concatenate[Params, Rest], Value],
    tx: optax.GradientTransformation,
    *,
    max_norm: Scalar | None = None,
    has_aux: bool = False,
) -> Callable[Concatenate[Params, Tree, Rest], tuple[Params, Tree, Value, jax.Array]]:
    """Makes a train step that updates each layer as soon as the backward pass has its gradient.

    The result is that of `jax.value_and_grad`, `tx.update` and `optax.apply_updates`. But the
    gradient of the stacked leaves is never held for more than one layer. The model needs no change:
    it may use `lax.scan`, or the scans of Flax and Equinox, with or without `remat`.

    Call the step under `jit`, with the parameters and the state donated. With `max_norm`, the
    backward pass through the layers runs twice: once for the norm, and once for the step.

    Args:
        fun: A scalar function of the parameters, and of any further arguments.
        tx: The whole optimizer, from `per_layer`.
        max_norm: Clips the whole gradient to this global norm first. A step whose norm is not
            finite is then skipped, and changes nothing. Pass `math.inf` to skip without clipping.
        has_aux: Whether `fun` returns `(value, aux)`, where `aux` is a tree of arrays.

    Returns:
        A function `step(params, opt_state, *args, **kwargs)`. It gives the new parameters, the new
        state, the result of `fun`, and the gradient's norm before any clip.

    Raises:
        TypeError: If `tx` is not from `per_layer`.
        ValueError: When the step is traced, if a stacked leaf's gradient does not come straight
            from a scan over that leaf, as when the leaf is used outside its scan too.

    Examples:
        >>> def loss(params, x):
        ...     return jax.lax.scan(lambda x, w: (w * x, None), x, params["layers"])[0]
        >>> tx, w = optaxx.per_layer(optax.sgd(0.1), "layers"), {"layers": jnp.array([3.0, 4.0])}
        >>> w, state, value, norm = jax.jit(step_in_backward(loss, tx))(w, tx.init(w), 1.0)
        >>> print(w["layers"], value, norm)
        [2.6 3.7] 12.0 5.0
    """
    if not isinstance(tx, PerLayer):
        raise TypeError(
            "tx must come straight from per_layer. Put wrappers such as master_weights inside "
            "per_layer, and pass max_norm in place of a clip or an overflow check. In place of "
            "train_only, pass the frozen weights to the step as a further argument."
        )
    if max_norm is not None:
        max_norm = check_number("max_norm", max_norm, above=0, below=None)

    def step(
        params: Params, opt_state: Tree, *args: Rest.args, **kwargs: Rest.kwargs
    ) -> tuple[Params, Tree, Value, jax.Array]:
        params = flax_boxes.read_mutable(params)
        leaves = Leaves(params)

        def loss(weights: list[jax.Array]) -> Value:
            return interpreter.call_purely(
                lambda p: fun(p, *args, **kwargs), leaves.replace(weights)
            )

        def run(weights: list[jax.Array]) -> tuple[list[jax.Array], Tree, Tree, jax.Array]:
            value_and_grad = jax.value_and_grad(loss, has_aux=has_aux)
            return _step(value_and_grad, tx, leaves.replace(weights), opt_state, max_norm)

        weights, new_state, value, norm = interpreter.without_dead_code(run, leaves.arrays())
        return leaves.replace(weights), new_state, cast(Value, value), norm

    return step


class _Part(NamedTuple):
    """A stack, or the rest."""

    tx: Inner
    params: Tree  # With the other parts masked out.
    state: Tree
    labels: tuple[str, ...]  # The way to that state, through one `per_layer` or several.


def _parts(
    tx: PerLayer, params: Tree, state: Tree, outer_labels: tuple[str, ...] = ()
) -> tuple[list[_Part], _Part]:
    """Returns the stacks and the rest, through any `per_layer` that is another's rest."""
    places = members(tx.stacked, params)
    require_labels(state, list(places))
    part_at = masks.parts(params, params)

    def part(label: str, inner: Inner) -> _Part:
        own_state = _states_in(state)[label].inner_state
        return _Part(inner, part_at(places[label]), own_state, (*outer_labels, label))

    stacks = [part(label, tx.inner) for label in places if label != REST]
    rest = part(REST, tx.rest)
    if isinstance(tx.rest, PerLayer):
        further, rest = _parts(tx.rest, rest.params, rest.state, rest.labels)
        stacks += further
    return stacks, rest


def _states_in(state: Tree) -> dict[str, optax.MaskedState]:
    return cast(dict[str, optax.MaskedState], cast(optax.PartitionState, state).inner_states)


def _with_part(state: Tree, labels: tuple[str, ...], new: Tree) -> Tree:
    """Returns the whole state, with that of one part replaced."""
    if not labels:
        return new
    label, *inner_labels = labels
    states = _states_in(state)
    own = _with_part(states[label].inner_state, tuple(inner_labels), new)
    return optax.PartitionState({**states, label: optax.MaskedState(own)})


class _Pass(NamedTuple):
    """The results of a forward and backward pass."""

    value: Tree
    gradients: dict[str, jax.Array]  # Those of the stacks are never read, and so never stored.
    scans: list[tuple[LayerScan, Result]]


class _Program:
    """The loss and its gradient, and the scan that gives each stacked gradient."""

    def __init__(self, value_and_grad: _ValueAndGrad, params: Tree, stacked: list[str]) -> None:
        leaves = Leaves(params)
        self._weights = dict(zip(leaves.names, leaves.arrays(), strict=True))
        self._stacked = stacked
        self._traced, (value, _) = jax.make_jaxpr(value_and_grad, return_shape=True)(
            leaves.arrays()
        )
        self._value_structure = jax.tree.structure(value)
        self.sources = gradient_scans.find(
            self._traced.jaxpr, self._traced.consts, self._weights, stacked
        )

    def run(self, to_step: Sequence[Share]) -> _Pass:
        """Runs the program. Each scan measures its gradients, and steps its own of these shares."""
        inputs = {name: Node(weight) for name, weight in self._weights.items()}
        names = {inputs[name]: name for name in self._stacked}
        scans = []

        def on_scan(number: int, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
            sources = {k: x for k, x in self.sources.items() if x is not None and x.scan == number}
            scan = LayerScan(number, eqn, operands, names, sources)
            result = scan.run(to_step)
            scans.append((scan, result))
            return result.outputs

        out = gradient_scans.replay(
            self._traced.jaxpr, self._traced.consts, list(inputs.values()), names, on_scan
        )
        results = interpreter.values_of(out)
        value_count = self._value_structure.num_leaves
        value = self._value_structure.unflatten(results[:value_count])
        return _Pass(value, dict(zip(inputs, results[value_count:], strict=True)), scans)


def _step(
    value_and_grad: _ValueAndGrad,
    tx: PerLayer,
    params: Tree,
    opt_state: Tree,
    max_norm: Scalar | None,
) -> tuple[list[jax.Array], Tree, Tree, jax.Array]:
    """Returns the new weights, the new state, the value and the gradient's norm."""
    stack_parts, rest = _parts(tx, params, opt_state)
    stacked = [name for part in stack_parts for name in Leaves(part.params).names]
    program = _Program(value_and_grad, params, stacked)

    stacks = {}
    all_shares = []
    for part in stack_parts:
        stack = Stack(part.tx, cast(StackState, part.state), extra={})
        require_depth(stack, len(Leaves(part.params).arrays()[0]))
        stacks[part.labels] = stack
        all_shares += shares.divide(stack, Leaves(part.params), program.sources)

    first_pass = program.run(all_shares if max_norm is None else ())
    rest_leaves = Leaves(rest.params)
    rest_grads: list[Leaf] = [first_pass.gradients[name] for name in rest_leaves.names]
    rest_squares = norms.sums_of_squares(rest_grads)
    norm = norms.norm([*(result.square for _, result in first_pass.scans), *rest_squares])
    clip = None if max_norm is None else Clip(clip_factor(norm, max_norm), jnp.isfinite(norm))

    updates, rest_state = _update_rest(rest, Measured(rest_leaves, rest_grads, rest_squares), clip)
    weights = {}
    for name, weight, move in zip(
        rest_leaves.names, rest_leaves.arrays(), rest_leaves.matching(updates), strict=True
    ):
        weights[name] = jnp.asarray(optax.apply_updates(weight, move))
    new_state = _with_part(opt_state, rest.labels, rest_state)

    arrays = {stack: {} for stack in stacks.values()}
    for scan, result in first_pass.scans:
        if clip is not None and scan.sources:
            result = scan.run(all_shares, clip)
        for share in result.shares:
            weights |= share.held.weights
            arrays[share.stack] |= share.held.arrays
    for labels, stack in stacks.items():
        new_state = _with_part(new_state, labels, stack.with_arrays(arrays[stack]))
    return [weights[name] for name in Leaves(params).names], new_state, first_pass.value, norm


def _update_rest(rest: _Part, grads: Measured, clip: Clip | None) -> tuple[Tree, Tree]:
    if clip is None:
        return rest.tx.update(grads.leaves.replace(grads.values), rest.state, rest.params)
    clipped = Measured(
        leaves=grads.leaves,
        values=[scaled(g, clip.factor) for g in grads.values],
        squares=[square * clip.factor**2 for square in grads.squares],
    )
    return update_unless(~clip.is_finite, rest.tx, clipped, rest.state, rest.params, {})
