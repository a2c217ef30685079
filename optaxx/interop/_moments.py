"""Finding and setting the moments and step counts in any chain, ours or stock optax's."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optaxx._foundations import checks, codes, nesting, notes, paths, states, storage
from optaxx._foundations.noise import NEAREST
from optaxx._foundations.stock import ADAM_FAMILY
from optaxx._foundations.traits import Traits
from optaxx._foundations.types import T, Tree
from optaxx._sparse import backlog
from optaxx.interop._arrays import placed_like
from optaxx.interop._conventions import MOMENTS
from optaxx.interop._steps import Betas


class Moments(NamedTuple):
    """What a rule keeps for one parameter."""

    rule: str
    arrays: dict[str, jax.Array]  # By slot.
    count: jax.Array | None
    betas: Betas


def find(opt_state: Tree, rule: str | None, betas: Betas) -> dict[str, Moments]:
    """The moments of each parameter that has any, by path."""
    stock_rule = checks.choice("rule", rule or "adam", ("adam", "adamax", "radam"))
    out = {}
    for state, _ in nesting.find(opt_state):
        if (kind := nesting.traits_of(state).moments) is None:
            continue
        fields = paths.fields_of(state)
        trees = {slot: storage.decoded(fields[slot]) for slot in MOMENTS if slot in fields}
        own = np.asarray(fields["betas"]).tolist() if "betas" in fields else betas
        count = cast(jax.Array | None, fields.get("count"))
        for path in next(iter(trees.values())):
            if path in out:
                raise ValueError(f"Two rules keep moments for {path!r}; the other side has one.")
            arrays = {slot: tree[path] for slot, tree in trees.items()}
            out[path] = Moments(stock_rule if kind == ADAM_FAMILY else kind, arrays, count, own)
    if not out:
        raise ValueError(
            "opt_state has no state of momentum, Adam, Adamax, RAdam, LAMB or Adagrad."
        )
    return out


def require_settled(opt_state: Tree) -> None:
    """Raises if the state holds work that another framework has no place for."""
    for state, _ in nesting.find(opt_state, states.DEFERRED):
        if state.settled_at != state.rate_state.count:
            raise ValueError("Some rows are behind: call catch_up(params, opt_state) first.")
    for state, _ in nesting.find(opt_state, (optax.MultiStepsState, states.AccumulateState)):
        if state[0]:  # The microbatches so far.
            raise ValueError("The state is in mid-accumulation: export after an update.")


def replace(opt_state: T, new: dict[str, dict[str, np.ndarray]]) -> T:
    """`opt_state` with the moments `new[path][slot]`."""

    def fill(slot: str, tree: Tree) -> Tree:
        if not isinstance(tree, states.Quantized):
            return _filled(tree, {k: new[k][slot] for k in paths.named(tree)})
        old, scales = map(paths.named, tree)
        values: dict[str, ArrayLike] = {k: new[k][slot] for k in old}
        for k in scales:
            x = jnp.asarray(values[k], jnp.float32)
            scales[k] = codes.largest(x, scales[k])
            values[k] = codes.encode(x, scales[k], old[k].dtype, NEAREST, floor=True)
        return states.Quantized(_filled(tree.codes, values), _filled(tree.scales, scales))

    return _rewrite_fields(opt_state, lambda traits: MOMENTS if traits.moments else (), fill)


def set_step(opt_state: T, step: int) -> T:
    """`opt_state` with every count of steps set."""

    def fill(_: str, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: placed_like(np.full(x.shape, step), x), tree)

    def forget(state: backlog.State) -> backlog.State:
        no_steps = np.asarray(state.ring)[int(state.rate_state.count) % backlog.RING]
        ring = placed_like(np.broadcast_to(no_steps, state.ring.shape), state.ring)
        return state._replace(ring=ring)

    opt_state = nesting.rewrite(opt_state, states.DEFERRED, forget)
    return _rewrite_fields(opt_state, lambda traits: traits.steps, fill)


def _filled(tree: Tree, new: Mapping[str, ArrayLike]) -> Tree:
    arrays = {k: placed_like(np.asarray(new[k]), x) for k, x in paths.named(tree).items()}
    return paths.updated(tree, arrays)


def _rewrite_fields(
    opt_state: T, chosen: Callable[[Traits], Collection[str]], fn: Callable[[str, Tree], Tree]
) -> T:
    def visit(state: tuple[Tree, ...]) -> tuple[Tree, ...]:
        if not (names := chosen(nesting.traits_of(state))):
            return state
        fields = paths.fields_of(state).items()
        return notes.rebuilt(state, (fn(name, x) if name in names else x for name, x in fields))

    return nesting.rewrite(opt_state, tuple, visit)
