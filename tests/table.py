"""Every transformation, as a whole optimizer, for the tests that all of them must pass."""

import functools
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax.numpy as jnp
import optax

import optaxx as ox
from optaxx._precision.storage import formats
from optaxx._state import classes
from optaxx._state.checks import forgotten_calls


class Entry(NamedTuple):
    make: Callable  # From a rate; its other defaults are injected as arrays.
    rate: float = 0.1
    reads_weights: bool = False  # Then `init` needs `jax.eval_shape` for abstract weights.
    takes_schedule: bool = True
    rounds_at_random: bool = False
    differentiable: bool = True
    outermost: bool = False  # Then it cannot be inside an overflow check.
    follows_the_rate: bool = False  # Then half-precision weights need a wrapper.
    lazy: bool = False  # Then a sparse gradient differs from its dense form.
    dtype: type = jnp.float32  # Of the weights.
    frozen: tuple[str, ...] = ()
    calls: int = 1  # Of `update`, for one step.
    without: Callable | None = None  # From a rate, the optimizer less what this row is about.
    for_stacks: Callable | None = None  # In place of `make`, if that must be told of a stack.


def then_rate(*links, lr):
    return optax.chain(*links, ox.scale_by_learning_rate(lr))


def with_small_int8(tx):
    """`tx`, with int8 state even for leaves as small as those of the tests."""

    def init(params):
        with mock.patch.multiple(formats, _LARGE=0, _WIDE=2):
            return tx.init(params)

    return tx._replace(init=init)


def taking_dense(tx):
    """`tx`, whose `lazy` lets a gradient through that has only dense leaves."""

    def update(*args, **extra):
        with forgotten_calls.dense_on_purpose():
            return tx.update(*args, **extra)

    return tx._replace(update=update)


class UnknownState(NamedTuple):
    count: object
    mu: object
    nu: object
    betas: object


def unknown_adam():
    """Our Adam, which takes every kind of gradient, with a state that optaxx does not know."""
    rule = ox.scale_by_adam()

    def update(updates, state, params=None):
        updates, state = rule.update(updates, classes.AdamState(*state), params)
        return updates, UnknownState(*state)

    return optax.GradientTransformation(lambda params: UnknownState(*rule.init(params)), update)


def after_a_plateau(lr, patience=1, factor=0.5):
    plateau = ox.scale_on_plateau(patience, factor)
    tx = optax.chain(ox.sgd(lr), plateau)

    def init(params):
        return functools.reduce(plateau.report, [1.0, 2.0, 3.0], tx.init(params))

    return tx._replace(init=init)


def momentum(lr):
    return ox.sgd(lr, 0.5)


def in_half_precision(wrap):
    """Around Adagrad, whose step is sparse or dense as its gradient is."""
    return Entry(
        lambda lr: wrap(ox.adagrad(lr)),
        0.5,
        reads_weights=True,
        dtype=jnp.float16,
        without=ox.adagrad,
    )


TABLE = {
    "adam": Entry(lambda lr, b1=0.9, b2=0.99, eps=1e-8: ox.adam(lr, b1, b2, eps)),
    "adamw": Entry(
        lambda lr, wd=1e-3, root=1e-9: ox.adamw(
            lr,
            eps_root=root,
            weight_decay=lambda t: wd / (1 + t),
            mask="kernel|table",
            nesterov=True,
        )
    ),
    "adam_bfloat16": Entry(lambda lr: ox.adam(lr, state_dtype=jnp.bfloat16), rounds_at_random=True),
    "adam_int8": Entry(
        lambda lr: with_small_int8(ox.adam(lr, state_dtype=jnp.int8)), differentiable=False
    ),
    "compact_state": Entry(
        lambda lr: with_small_int8(ox.compact_state(then_rate(unknown_adam(), lr=lr))),
        without=ox.adam,
    ),
    "adamax": Entry(lambda lr, b2=0.99, eps=1e-8: ox.adamax(lr, b2=b2, eps=eps)),
    "adagrad": Entry(lambda lr, start=0.1, eps=1e-7: ox.adagrad(lr, start, eps), 0.5),
    "row_wise_adagrad": Entry(
        lambda lr: ox.adagrad(lr, row_wise=True),
        0.5,
        for_stacks=lambda lr, **stacked: ox.adagrad(lr, row_wise=True, **stacked),
    ),
    "radam": Entry(lambda lr, b2=0.9: ox.radam(lr, b2=b2)),
    "lamb": Entry(lambda lr, cap=2.0: ox.lamb(lr, max_weight_norm=cap), 0.02),
    "muon": Entry(lambda lr, beta=0.5, eps=1e-8: ox.muon(lr, beta=beta, eps=eps), 0.05),
    "sgd": Entry(lambda lr, l1=1e-4, l2=1e-4: ox.sgd(lr, l1_decay=l1, l2_decay=l2)),
    "momentum": Entry(lambda lr, mu=0.9, damp=0.5: ox.sgd(lr, mu, dampening=damp)),
    "sparse_momentum": Entry(
        lambda lr, r=0.5: ox.sparse_momentum(lr, nesterov=True, rescale_grad=r)
    ),
    "trust_ratio": Entry(
        lambda lr: then_rate(ox.scale_by_trust_ratio(stacked="kernel"), lr=lr), 0.02, without=ox.sgd
    ),
    "clip_by_global_norm": Entry(
        lambda lr, c=4.0: then_rate(ox.clip_by_global_norm(c), lr=lr), without=ox.sgd
    ),
    "clip_by_norm": Entry(lambda lr, c=2.0: then_rate(ox.clip_by_norm(c), lr=lr), without=ox.sgd),
    "clip_by_value": Entry(
        lambda lr, c=0.5: then_rate(ox.clip_by_value(-c, c), lr=lr), without=ox.sgd
    ),
    "skip_nonfinite": Entry(lambda lr: ox.skip_nonfinite(momentum(lr))),
    "skip_spikes": Entry(
        lambda lr, f=1.01, n=10: ox.skip_spikes(momentum(lr), factor=f, history=n), without=momentum
    ),
    "track_leaf_norms": Entry(lambda lr: ox.track_leaf_norms(ox.sgd(lr)), outermost=True),
    "train_only": Entry(
        lambda lr: ox.train_only(momentum(lr), "kernel|^table"),
        outermost=True,
        frozen=("bias",),
        without=momentum,
    ),
    "accumulate": Entry(
        lambda lr, every=2: ox.accumulate(momentum(lr), every), calls=2, without=momentum
    ),
    "dynamic_loss_scale": Entry(
        lambda lr, every=3, scale=2.0: ox.dynamic_loss_scale(
            optax.chain(ox.clip_by_global_norm(1.0), ox.adam(lr)),
            init_scale=scale,
            max_scale=4.0,
            growth_interval=every,
        )
    ),
    "master_weights": in_half_precision(ox.master_weights),
    "master_weights_24": in_half_precision(functools.partial(ox.master_weights, bits=24)),
    "stochastic_rounding": in_half_precision(ox.stochastic_rounding),
    "deferred_momentum": Entry(
        lambda lr, mu=0.9, l2=1e-3: ox.deferred_momentum(lr, mu, nesterov=True, l2_decay=l2),
        for_stacks=functools.partial(ox.deferred_momentum, l2_decay=0.1),
    ),
    "deferred_adam": Entry(
        lambda lr, b2=0.99, wd=1e-3: ox.deferred_adam(lr, b2=b2, weight_decay=wd, mask="table"),
        for_stacks=functools.partial(ox.deferred_adam, weight_decay=0.1),
    ),
    "average_weights": Entry(
        lambda lr, decay=0.9: ox.average_weights(ox.adagrad(lr), decay),
        0.5,
        reads_weights=True,
        for_stacks=lambda lr, **stacked: ox.average_weights(ox.adagrad(lr), 0.9, **stacked),
    ),
    "lookahead": Entry(
        lambda lr, k=3, alpha=0.5: ox.lookahead(ox.adam(lr), sync_period=k, slow_step_size=alpha),
        reads_weights=True,
        without=ox.adam,
    ),
    "param_groups": Entry(
        lambda lr, scale=0.5: ox.param_groups(
            ox.adam, [{"mask": "table", "lr_scale": scale, "b1": 0.8}], learning_rate=lr
        ),
        without=ox.adam,
    ),
    "prune": Entry(
        lambda lr, p=2.0: ox.prune(ox.adam(lr), p, period=2), reads_weights=True, without=ox.adam
    ),
    "prune_once": Entry(lambda lr: ox.prune(ox.sgd(lr), 2), reads_weights=True, without=ox.sgd),
    "plateau": Entry(after_a_plateau, without=ox.sgd, follows_the_rate=True),
    "deberta": Entry(
        lambda lr: ox.recipes.deberta(
            400, learning_rate=lr, warmup_proportion=0, fp16=True, loss_scale=1, lookahead_k=2
        ),
        reads_weights=True,
        takes_schedule=False,
        dtype=jnp.float16,
    ),
    "popart": Entry(lambda lr: ox.recipes.popart("lamb", lr=lr, loss_scaling=2.0), 0.02),
    "per_layer": Entry(
        lambda lr: ox.per_layer(ox.lamb(lr), "kernel"), 0.02, reads_weights=True, without=ox.lamb
    ),
    "replicated": Entry(lambda lr: ox.replicated(ox.lamb(lr)), 0.02),
    "lazy": Entry(lambda lr: taking_dense(ox.lazy(ox.adam(lr))), lazy=True, without=ox.adam),
    "skip_zero_rows": Entry(
        lambda lr: taking_dense(
            ox.lazy(ox.adam(lr, eps_placement="before_correction"), skip_zero_rows=True)
        ),
        lazy=True,
    ),
}
