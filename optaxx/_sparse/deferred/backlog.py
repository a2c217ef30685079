"""The steps that idle rows have missed under a deferred optimizer.

With no gradient, a step is the same simple function for every row. So any run of such steps can be
summed up in a few numbers, which all the rows share. Under momentum 0.5 with the rates 1 and then
2, a row with velocity `v` that sits out both steps has missed

    weight -= 1 * 0.5*v + 2 * 0.25*v,     v *= 0.25

and the two factors of `v`, -1 and 0.25, are all that must be kept. A ring has such an entry for
each of the last `RING` steps, which sums up all the steps since that one. Every step advances all
the entries. Each row notes in `since` when it was last up to date, and so which entry is its own.

With decay there are also factors of the weight. The weight's own factor is stored less 1, so that
it gives the change, and a tiny decay is not rounded away.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optaxx._backends import scheduling
from optaxx._dtypes import finite_part, like, root
from optaxx._state.classes import DeferredAdamState, DeferredState
from optaxx._tables import gather_scatter
from optaxx._trees.leaves import as_dict
from optaxx._types import Scalar

RING = 2048
"""The ring's length. Each step settles `1/RING` of the rows, so that none outlives it."""

_MIDDLE = 2
State: TypeAlias = DeferredState | DeferredAdamState
Moments: TypeAlias = tuple[jax.Array, ...]
Change: TypeAlias = tuple[jax.Array, Moments]
"""What to add to the weights, and the new moments."""


def slots(state: State) -> tuple[str, ...]:
    """Returns the fields that hold the moments."""
    return ("trace",) if isinstance(state, DeferredState) else ("mu", "nu")


def settle(state: State, name: str, since: jax.Array, w: jax.Array, moments: Moments) -> Change:
    """Catches up those rows of a weight that were current after `since` steps."""

    def columns(table: jax.Array, ids: jax.Array) -> list[jax.Array]:
        found = gather_scatter.take(table.astype(jnp.finfo(moments[0].dtype).dtype), ids)
        return [jnp.expand_dims(x, range(x.ndim, w.ndim)) for x in jnp.unstack(found, axis=-1)]

    w = finite_part(w)
    # A row misses its turn if its table's gradient is `None` then, and may outlive its entry. That
    # has been counted in `stale_rows`. The oldest entry is the nearest to the one that it has lost.
    entry = jnp.maximum(since, state.rate_state.count - (RING - 1)) % RING
    if isinstance(state, DeferredState):
        w_from_w, w_from_v, v_from_w, v_from_v = columns(state.ring.reshape(RING, 4), entry)
        (v,) = moments
        return w_from_w * w + w_from_v * v, (v_from_w * w + v_from_v * v,)

    entry = 2 * entry + as_dict(state.decays)[name]
    missed = AdamEntry(*columns(state.ring.reshape(2 * RING, -1), entry))
    m, v = moments
    return missed.settle(w, m, v, like(state.eps, w))


def due(state: State, size: int) -> jax.Array:
    """Returns the ids whose turn it is to be settled. They are padded, so that tables share loops.

    A row's turn is its id modulo `RING`, so it stays the same when the table is resized. A state of
    format version 1 takes the rows in `RING` consecutive blocks, until all are current at once.
    """
    share = -(-size // RING)
    turn = state.rate_state.count % RING
    lanes = jnp.arange(share + -share % 64, dtype=jnp.int32)
    ids = jnp.where(state.settled().has_turns_by_id(), lanes * RING + turn, turn * share + lanes)
    return jnp.where(lanes < share, ids, -1)


def stamp(since: jax.Array, count: jax.Array) -> jax.Array:
    """Returns `count` for each row. Waiting for the old stamps lets XLA overwrite them in place."""
    return scheduling.after(since < 0, count, replacing=since)


def empty_ring(no_steps: np.ndarray, dtype: np.dtype) -> jax.Array:
    """Returns a ring in which nothing has been missed."""
    return jnp.tile(jnp.array(no_steps, dtype), (RING, 1, 1))


NO_MOMENTUM_STEPS = np.array([[0, 0], [0, 1]])


def advance_momentum(
    ring: jax.Array, idle_step: Callable[[jax.Array, Moments], Change]
) -> jax.Array:
    """Adds a step to each entry, which is the 2x2 matrix that maps a `(weight, velocity)`."""
    moved = ring[:, 0]
    velocity = ring[:, 1]
    change, (velocity,) = idle_step(moved + jnp.array([[1, 0]], ring.dtype), (velocity,))
    return jnp.stack([moved + change, velocity], axis=1)


class AdamEntry(NamedTuple):
    """Some idle steps of AdamW. The ring has one for leaves without decay, and one for the rest.

    On its `k`th idle step, a row with moments `m` and `v` moves by `-m * a_k / (r*s_k + eps)`,
    where `r = sqrt(v)`. The factors `a_k` and `s_k` hold the rate, the betas' powers and the bias
    corrections, and are the same for all rows. Only `eps` keeps `r` from being taken out of the sum

        S(r) = sum(a / (r*s + eps))

    So the entry keeps what is needed for three sizes of `r`, and `_divisor` interpolates.
    """

    decay: jax.Array  # The product of the weight's factors, less 1.
    b1: jax.Array  # The product of the first moment's.
    b2: jax.Array
    ratio: jax.Array  # That of `b1 / sqrt(b2)`, which lasts after both have underflowed.
    far_below: jax.Array  # sum(a): where `sqrt(v)` is far below `eps`.
    between: jax.Array  # sum(a / (_MIDDLE*s + 1)): where it is `_MIDDLE` times `eps`.
    far_above: jax.Array  # sum(a / s)

    def advanced(
        self, rate: Scalar, decay: jax.Array, betas: tuple[Scalar, Scalar], biases: Moments
    ) -> "AdamEntry":
        """Returns the entry after one more step, whose bias corrections divide by `biases`."""
        b1 = self.b1 * betas[0]
        b2 = self.b2 * betas[1]
        ratio = self.ratio * (betas[0] / betas[1] ** 0.5)
        step_size = rate / biases[0]
        shrink = rate * decay

        def added(total: jax.Array, term: jax.Array) -> jax.Array:
            return total + (step_size * term - shrink * total)

        return AdamEntry(
            decay=self.decay - shrink * (1 + self.decay),
            b1=b1,
            b2=b2,
            ratio=ratio,
            far_below=added(self.far_below, b1),
            between=added(self.between, b1 / (_MIDDLE * root(b2 / biases[1]) + 1)),
            far_above=added(self.far_above, ratio * root(biases[1])),
        )

    def settle(self, w: jax.Array, m: jax.Array, v: jax.Array, eps: Scalar) -> Change:
        size = jnp.maximum(root(abs(v)), np.finfo(np.float32).tiny)
        change = self.decay * w - m * self.far_above / self._divisor(size, eps)
        return change, (self.b1 * m, self.b2 * v)

    def _divisor(self, r: jax.Array, eps: Scalar) -> jax.Array:
        """Returns the `r + eps*y` for which `S(r) = far_above / (r + eps*y)`.

        For a single step, `y` is the constant `1/s`. For more it rises slowly with `r`, and it
        matters less the larger `r` is. Two of its values follow from the sums that are kept:

            r = 0              S = far_below / eps     y = far_above / far_below
            r = _MIDDLE * eps  S = between / eps       y = far_above / between - _MIDDLE

        The curve `y = least + rise * r / (r + eps*least)` is fitted through both.
        """
        # With no steps to sum, these values keep the divisor above zero.
        is_empty = self.between == 0
        below = jnp.where(is_empty, 1, self.far_below)
        between = jnp.where(is_empty, 1 / (_MIDDLE + 1), self.between)
        above = jnp.where(is_empty, 1, self.far_above)

        least = above / below
        at_the_middle = above / between - _MIDDLE
        rise = (at_the_middle - least) * (1 + least / _MIDDLE)
        y = least + rise * r / (r + eps * least)
        return r + eps * y


NO_ADAM_STEPS = np.array([[0, 1, 1, 1, 0, 0, 0]] * 2)
