"""Training half-precision weights without losing their small steps."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from optaxx._arguments import check_choice
from optaxx._backends import cpu, scheduling
from optaxx._dtypes import distance, has_half, is_half, widen
from optaxx._precision.storage import precise_weights
from optaxx._precision.storage.precise_weights import Weight, wide_copy
from optaxx._precision.storage.rounded_updates import follow_rows
from optaxx._precision.storage.rounding_noise import CountAndRows
from optaxx._state import steps
from optaxx._state.checks import link_order
from optaxx._state.checks.order_check import check_order
from optaxx._state.classes import MasterState, RoundingState
from optaxx._state.hints import DERIVATIONS
from optaxx._state.placement import init_at_once
from optaxx._state.skipped_step import Skip
from optaxx._state.wrapping import Inner, Transformation, as_inner, transformation
from optaxx._tables.arithmetic import map_values
from optaxx._tables.indexed_slices import is_sparse
from optaxx._trees import paths
from optaxx._trees.leaves import Leaves, per_weight
from optaxx._types import Tree


def master_weights(
    inner: optax.GradientTransformation | optax.MultiSteps, *, bits: int = 32
) -> optax.GradientTransformationExtraArgs:
    """Trains precise copies of the half-precision leaves.

    Without it, a step smaller than a weight's last digit is rounded at random by our learning rate,
    and is lost under optax's. `inner` sees float32 weights and gradients, and the updates take each
    weight to its rounded copy, so nothing may change them afterwards. Wider leaves get no copy.

    A weight that is changed from outside, say by loading it after `init`, is kept. A float32 copy
    restarts from it. A 24-bit one is within half a last digit of it. To load or save all the
    digits, use `set_master_weights` and `get_master_weights`.

    Paper: Micikevicius et al., [Mixed Precision Training](https://arxiv.org/abs/1710.03740), 2018.

    Args:
        inner: A whole optimizer, learning rate included.
        bits: 32 keeps a float32 copy, in four bytes of state. 24 keeps one byte, which extends
            the weight by eight bits, and is rounded stochastically.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If `bits` is neither of those, or `update` gets no parameters.

    Examples:
        >>> tx, w = master_weights(optaxx.sgd(2**-10)), jnp.ones(1, jnp.bfloat16)
        >>> state = tx.init(w)
        >>> for _ in range(16):
        ...     updates, state = tx.update(jnp.ones(1), state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> print(w)
        [0.984375]
    """
    return _wrap(as_inner("inner", inner), check_choice("bits", bits, (32, 24)))


def stochastic_rounding(
    inner: optax.GradientTransformation | optax.MultiSteps,
) -> optax.GradientTransformationExtraArgs:
    """Rounds half-precision weights up or down at random, so that small steps count on average.

    Our learning rate does this by itself. Use this wrapper for a stock optimizer, or for a chain
    that goes on after the rate.

    It keeps no copy of the weights. A step of a tenth of a weight's last digit moves it by a whole
    digit, one time in ten. The noise is a hash of the step count, of the weight's path and
    position, and of the size of its step. So it needs no key, and is the same on every replica.

    `inner` sees float32 weights and gradients. The updates take each weight to its rounded
    value, so nothing may change them afterwards. Wider leaves are left as they are.

    Inside `shard_map`, the position is that within the shard. If `init` is called again and again,
    as in federated rounds, a step that always has the same size, such as Lion's, gets the same
    noise each time. Then use `master_weights`, or keep the state between rounds.

    Paper: Gupta et al., [Limited Numerical Precision](https://arxiv.org/abs/1502.02551), 2015.

    Args:
        inner: A whole optimizer, learning rate included.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If `update` gets no parameters.

    Examples:
        >>> tx, w = stochastic_rounding(optax.sgd(0.001)), jnp.ones(10_000, jnp.bfloat16)
        >>> w = optax.apply_updates(w, tx.update(w, tx.init(w), w)[0])
        >>> print(f"{w.mean(dtype=jnp.float32):.4f}")
        0.9990
    """
    return _wrap(as_inner("inner", inner), 16)


def _wrap(inner: Inner, bits: int) -> Transformation:
    """Returns `inner` on weights of this many bits. With 16, nothing is kept beside them."""
    wrapper_name = "stochastic_rounding" if bits == 16 else "master_weights"

    def first_extra(weight: jax.Array) -> jax.Array | None:
        if bits == 16 or not is_half(weight):
            return None
        if bits == 24:
            return jnp.zeros_like(weight, jnp.int8)
        return wide_copy(weight)

    def first_state(params: Tree) -> MasterState | RoundingState:
        extras = per_weight(first_extra, params)
        inner_state = inner.init(jax.tree.map(lambda x: widen(x) if is_half(x) else x, params))
        if bits == 32:
            return check_order(MasterState(extras, inner_state))
        return check_order(RoundingState(jnp.zeros((), jnp.int32), extras, inner_state))

    def init(params: Tree) -> MasterState | RoundingState:
        if has_half(params):
            return init_at_once(first_state, params)
        return first_state(params)

    def update(
        updates: Tree, state: MasterState | RoundingState, params: Tree = None, **extra: object
    ) -> tuple[Tree, MasterState | RoundingState]:
        grads = Leaves(updates, params)
        grads.weights(wrapper_name)  # Raises if there are none.
        skip = Skip.of(state)
        narrow = _narrow_weights(params, state, needs_extras=bits > 16)

        # The inner optimizer steps the precise weights, and knows nothing of half precision.
        precise = {name: weight.precise() for name, weight in narrow.items()}
        derivations = [(precise[name], Partial(Weight.precise, x)) for name, x in narrow.items()]
        wide_grads = grads.replace(map_values(widen, g) for g in grads)
        with DERIVATIONS.holding(derivations):
            out, inner_state = inner.update(
                wide_grads, state.inner_state, paths.updated(params, precise), **extra
            )

        # Each step becomes the distance from the stored weight to the new precise one, which
        # `apply_updates` then rounds.
        inner_steps = Leaves(out, params)
        moves = dict(zip(inner_steps.names, inner_steps, strict=True))
        extras = {}
        last_target = None
        for name in [name for name in moves if name in narrow]:
            step = moves[name]
            weight = narrow[name]
            seed = functools.partial(precise_weights.seed, state, name)
            if is_sparse(step):
                moves[name], extras[name] = follow_rows(step, weight, seed, skip)
            else:
                # A skipped step leaves the same precise weight, in a form that needs no old buffer.
                target = weight.rounded(
                    skip.keep(precise[name] + step, precise[name]), step, seed()
                )
                if bits == 24 and isinstance(state, RoundingState) and target.size:
                    target = _in_turn(target, last_target, CountAndRows.of(state.count).count)
                    last_target = target
                new = weight.holding(target)
                moves[name] = distance(new.value, weight.value)
                extras[name] = new.extra
            link_order.note_final(wrapper_name, [moves[name]], is_rounded=True)

        out = inner_steps.replace(moves.values())
        new_extras = paths.updated(precise_weights.extras_in(state), extras)
        if isinstance(state, MasterState):
            return out, skip.handled(MasterState(new_extras, inner_state), "master")

        # A call that took no step must not move the noise on.
        count = CountAndRows.of(state.count)
        was_idle = steps.Call(state.inner_state, inner_state).was_idle()
        count = Skip(was_idle).undo(count.next(), count)
        new_state = RoundingState._make([count.as_field(), new_extras, inner_state])
        return out, skip.handled(new_state, "correction")

    return transformation(init, update, wrapper_name)


def _narrow_weights(
    params: Tree, state: MasterState | RoundingState, *, needs_extras: bool
) -> dict[str, Weight]:
    """Returns the weights that are in half precision, or were at `init`, by path."""
    weights = Leaves(params)
    extras = weights.optional(precise_weights.extras_in(state))
    narrow = {}
    for name, value, extra in zip(weights.names, weights.arrays(), extras, strict=True):
        if needs_extras and is_half(value) and extra is None:
            raise ValueError(
                f"{name!r} is {value.dtype} now, but was wider at init, so it has no master copy. "
                "Cast the weights before init."
            )
        if is_half(value) or extra is not None:
            narrow[name] = Weight(value, extra)
    return narrow


def _in_turn(target: jax.Array, last_target: jax.Array | None, count: jax.Array) -> jax.Array:
    """Returns `target`, computed only after the last leaf's.

    A CPU stores each target, since it writes the weight and its correction in two loops. XLA would
    compute all the leaves' targets first. Taken one after another, they share one buffer.
    """

    def after_the_last(x: jax.Array) -> jax.Array:
        not_negative = count
        if last_target is not None:
            not_negative |= (last_target.ravel()[0] > 0).astype(count.dtype)
        return scheduling.after(not_negative < 0, x, stored=True)

    return cpu.on_one_cpu(after_the_last, lambda x: x, target)
