"""Why a stack cannot be stepped one layer at a time, and what works instead."""

from jax.extend.core import JaxprEqn

from optaxx._trees import paths

MICROBATCHES = (
    "For microbatches, give the activations a first axis that counts them, and loop over it inside "
    "the layer's body, as in jax.lax.map(jax.checkpoint(lambda x: layer(x, w)), xs)."
)
_CAUSES = {
    "add_any": (
        "it is used outside its scan too, or in more than one scan. For two forward passes, join "
        "their batches into one."
    ),
    "scan": (
        f"a scan uses it whole in every round, as when that scan is inside another. {MICROBATCHES}"
    ),
    "cond": "its scan is inside lax.cond.",
    "shard_map": "its scan is inside shard_map.",
    "while": "it is used in a while loop.",
    "transpose": "its scan runs along another axis than the first.",
    "pad": (
        "it is sliced or indexed, and not scanned over as a whole. To freeze the first layers, "
        "keep them in a stack of their own, and leave that out with train_only."
    ),
}


def of_the_model(leaf: str, eqn: JaxprEqn) -> ValueError:
    name = eqn.primitive.name
    other = f"its gradient goes through {name!r}, and does not come straight from a scan over it."
    return ValueError(
        f"step_in_backward cannot step {leaf!r} one layer at a time: {_CAUSES.get(name, other)} If "
        "you leave it out of stacked, its whole gradient is held and stepped with the rest."
    )


def of_a_link(eqn: JaxprEqn) -> ValueError:
    # Our links name their operations, and stock optax's do not.
    place = f" in {eqn.source_info.name_stack}" if str(eqn.source_info.name_stack) else ""
    return ValueError(
        "A link outside per_layer needs a stack's whole gradient or update at once, for "
        f"{eqn.primitive.name!r}{place}. Move it inside per_layer, where it sees one layer. "
        "Outside may stand train_only, dynamic_loss_scale, skip_nonfinite, skip_spikes, "
        "clip_by_global_norm and scale_on_plateau."
    )


def of_two_scans(leaves: list[str]) -> ValueError:
    return ValueError(
        f"The rule steps {paths.preview(sorted(leaves))} together, as a clip does. But they are in "
        "different scans, so their gradients are never held at once. Make each scan a stack of its "
        'own: per_layer(tx, "encoder", rest=per_layer(tx, "decoder")).'
    )


def of_effects() -> ValueError:
    return ValueError(
        "A guard or a clip makes step_in_backward run the backward pass twice, but this one has a "
        "side effect, such as writing to a Ref. Return the value with has_aux, or use train_step."
    )
