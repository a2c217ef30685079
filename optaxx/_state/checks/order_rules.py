"""The orders that would be silently wrong, and what to tell the user. `classes` names them."""

from optaxx._state.traits import Ban, Does

_OUTERMOST = " Put it outermost, as in dynamic_loss_scale(optax.chain(...))."
_CHECK_OUTERMOST = " Put skip_nonfinite outermost, as in skip_nonfinite(optax.chain(...))."
_LAST = (
    ", which the deferred steps would bypass. Put it last in its chain, and use param_groups to "
    "give other leaves another optimizer."
)

LOSS_SCALE = (
    Ban(
        "around",
        Does.COVERS_SOME,
        "The loss scale covers only some of the parameters, or of the state. One loss can have "
        "only one scale, around one optimizer." + _OUTERMOST,
    ),
    Ban(
        "around",
        Does.UNKNOWN,
        "The loss scale is inside {}, which optaxx does not know. That might see scaled "
        "gradients, or hide an overflow." + _OUTERMOST,
    ),
    Ban(
        "before",
        None,
        "The loss scale follows a transformation that would see scaled gradients." + _OUTERMOST,
    ),
)

DYNAMIC_LOSS_SCALE = (
    *LOSS_SCALE,
    Ban(
        "after",
        None,
        "The loss scale is followed by a transformation that would act on skipped steps."
        + _OUTERMOST,
    ),
    Ban(
        "around",
        Does.GATES,
        "The loss scale is inside {}, so it would not see every overflow in time." + _OUTERMOST,
    ),
)

OVERFLOW_CHECK = (
    Ban(
        "inside",
        Does.ADAPTS_SCALE,
        "dynamic_loss_scale is inside another overflow check, which would keep its scale from "
        "ever backing off. Remove the outer one.",
    ),
)

_RUINED = "{} gets the gradients before the overflow check, so one NaN would ruin it for good."
OVERFLOW_CHECK_IN_USE = (
    Ban(
        "around",
        Does.SCHEDULES_INNER,
        "optax.inject_hyperparams is outside the overflow check, so its schedules would go on "
        "during skipped steps. Put it inside, as in dynamic_loss_scale(inject_hyperparams(...)).",
        unless_around=Does.CHECKS_OVERFLOW,
    ),
    Ban(
        "around",
        Does.KEEPS_GRADIENTS,
        _RUINED + _CHECK_OUTERMOST,
        unless_around=Does.CHECKS_OVERFLOW,
    ),
    Ban(
        "before",
        Does.KEEPS_GRADIENTS,
        _RUINED + _CHECK_OUTERMOST,
        unless_around=Does.CHECKS_OVERFLOW,
    ),
    Ban(
        "after",
        Does.KEEPS_GRADIENTS,
        "{} follows the overflow check, and would act on skipped steps." + _CHECK_OUTERMOST,
        unless_around=Does.CHECKS_OVERFLOW,
    ),
)

AVERAGE = (
    Ban(
        "inside",
        Does.DEFERS,
        "average_weights would miss the steps that deferred_momentum and deferred_adam put off. "
        "Use lazy or a dense optimizer, or use param_groups to average only the other leaves.",
    ),
    Ban(
        "inside",
        Does.GATES,
        "average_weights would count the calls on which {} takes no step. Put that outside it.",
    ),
    Ban(
        "after",
        None,
        "average_weights is followed by a transformation that might move more rows. Put that "
        "inside it, so that average_weights is outside.",
    ),
)

_SEES_FROZEN = "{} would see the frozen gradients. Put train_only outermost."
TRAIN_ONLY = Ban("around", Does.SKIPS, _SEES_FROZEN), Ban("before", None, _SEES_FROZEN)

LEAF_NORMS = (
    Ban("around", Does.SKIPS, "track_leaf_norms would not see skipped steps. Put it outside {}."),
)

PRUNE = (Ban("after", None, "prune is followed by another transformation. Put that inside prune."),)

_NESTED = (
    "accumulate is inside or around another window ({}). Use one accumulate, with the "
    "product of their lengths."
)
WINDOW = Ban("inside", Does.WINDOW, _NESTED), Ban("around", Does.WINDOW, _NESTED)

LOOKAHEAD = (
    Ban(
        "inside",
        Does.KEEPS_WEIGHTS,
        "lookahead would change updates that master_weights takes to be final. Put master_weights "
        "outside it.",
    ),
)

LAZY = (
    Ban(
        "inside",
        Does.PERIODIC,
        "Inside lazy, {} would reach only the rows of one step, but it needs every row once in "
        "a while. Put prune outside lazy, and lookahead too, or use param_groups to give "
        "them the dense leaves alone. In place of accumulate, optax.MultiSteps or apply_every, "
        "use microbatch_mean and update once.",
    ),
    Ban("inside", Does.AVERAGES, "Put average_weights outside lazy, where it is as cheap."),
    Ban(
        "inside",
        Does.DEFERS,
        "Inside lazy, deferred_momentum and deferred_adam would never reach the idle rows. They "
        "take sparse gradients as they are, so leave lazy out.",
    ),
)

STACK = (
    Ban(
        "inside",
        Does.SKIPS | Does.GATES | Does.SCALES_LOSS,
        "Inside per_layer, {} would see one layer, but it must decide for the whole model. Put it "
        "outside per_layer.",
    ),
    Ban(
        "inside",
        Does.DEFERS,
        "Inside per_layer every gradient is dense, so nothing can be deferred. Use adam or "
        "sparse_momentum for the layers, and give the deferred optimizer as rest=.",
    ),
)
COMPACT = (
    Ban(
        "inside",
        Does.BY_ROWS,
        "compact_state would decode and round every row on every step. Put it inside lazy.",
    ),
    Ban(
        "inside",
        Does.DEFERS,
        "compact_state cannot hold deferred_momentum or deferred_adam, whose moments catch_up "
        "needs as floats. Use lazy(compact_state(...)) for the tables.",
    ),
)


def every_step(wrapper: str) -> tuple[Ban, ...]:
    """Returns the bans of a wrapper that counts steps and follows the weights."""
    return (
        Ban(
            "inside",
            Does.SKIPS,
            f"{wrapper} would act on skipped steps. Put skip_nonfinite or dynamic_loss_scale "
            "outside it.",
        ),
        Ban(
            "inside",
            Does.DEFERS,
            f"{wrapper} needs every row up to date on every step, so it cannot hold "
            "deferred_momentum or deferred_adam. Use sparse_momentum or adam.",
        ),
        Ban(
            "inside",
            Does.AVERAGES,
            f"average_weights would not see the rows that {wrapper} moves. Put it outside.",
        ),
    )


def deferred(name: str) -> tuple[Ban, ...]:
    """Returns the bans of an optimizer that applies some of its steps in `catch_up`."""
    return (
        Ban(
            "around",
            Does.CHANGES_UPDATES | Does.UNKNOWN,
            f"The updates of {name} pass through {{}}" + _LAST,
        ),
        Ban("after", None, f"The updates of {name} pass through a later transformation" + _LAST),
        Ban("before", Does.READS_ALL_ROWS, f"A trust ratio before {name} would read stale rows."),
    )


def final(wrapper: str) -> tuple[Ban, ...]:
    """Returns the bans of a wrapper that must know exactly where the weights go."""
    message = (
        f"{{}} would change updates that {wrapper} takes to be final. Put it inside {wrapper}."
    )
    return (Ban("after", Does.CHANGES_UPDATES | Does.KEEPS_GRADIENTS, message),)
