"""A transformation for each of several groups of leaves."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import jax
import optax

from optaxx._state.wrapping import Inner, Transformation, transformation
from optaxx._trees import masks, paths
from optaxx._trees.leaves import Leaves, addable
from optaxx._types import Tree


def partition(
    transforms: Mapping[str, Inner],
    members: Callable[[Tree], Mapping[str, Sequence[int]]],
    name: str = "",
) -> Transformation:
    """Like `optax.partition`, and with its state, but without a walk of the tree for every group.

    `members` gives each label's places in `paths.flatten` of the parameters.
    """

    def init(params: Tree) -> optax.PartitionState:
        part = masks.parts(params, params)
        states = {k: transforms[k].init(part(places)) for k, places in members(params).items()}
        return optax.PartitionState({k: optax.MaskedState(x) for k, x in states.items()})

    def update(
        updates: Tree, state: optax.PartitionState, params: Tree = None, **extra: object
    ) -> tuple[Tree, optax.PartitionState]:
        grads = Leaves(updates, params)  # Checks the trees, and names what does not fit.
        updates = grads.replace(grads)
        tree = updates if params is None else params
        structure = jax.tree.structure(tree, is_leaf=paths.is_leaf)
        out = structure.flatten_up_to(updates)
        states = {}
        old = cast(Mapping[str, optax.MaskedState], state.inner_states)
        own_updates = masks.parts(updates, tree)
        own_params = masks.parts(tree, tree)
        for label, places in members(tree).items():
            steps, new = transforms[label].update(
                own_updates(places),
                old[label].inner_state,
                None if params is None else own_params(places),
                **extra,
            )
            steps = structure.flatten_up_to(steps)
            states[label] = optax.MaskedState(new)
            for j in places:
                out[j] = steps[j]
        return addable(structure.unflatten(out)), optax.PartitionState(states)

    return transformation(init, update, name)
