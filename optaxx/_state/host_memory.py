"""State that is kept in the host's memory, where a device cannot compute with it."""

import jax

from optaxx._types import T, Tree


def is_on_host(x: jax.Array) -> bool:
    return isinstance(x, jax.Array) and jax.typeof(x).memory_space == jax.memory.Space.Host


def on_device(tree: T) -> T:
    """Fetches any arrays that are on the host."""

    def fetched(x: jax.Array) -> jax.Array:
        return jax.device_put(x, jax.memory.Space.Device) if is_on_host(x) else x

    return jax.tree.map(fetched, tree)


def where_it_was(new_state: T, old_state: Tree) -> T:
    """Sends each array to the host if the one that it replaces was there."""
    if not any(map(is_on_host, jax.tree.leaves(old_state))):
        return new_state

    def placed(new: jax.Array, old: jax.Array) -> jax.Array:
        must_move = is_on_host(old) and not is_on_host(new)
        return jax.device_put(new, jax.memory.Space.Host) if must_move else new

    return jax.tree.map(placed, new_state, old_state)
