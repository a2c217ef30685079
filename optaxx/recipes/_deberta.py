"""DeBERTa's optimizer."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxx._arguments import (
    check_boolean,
    check_choice,
    check_decay_rate,
    check_integer,
    check_number,
)
from optaxx._gradients.accumulation import accumulate
from optaxx._precision.guards.loss_scale import dynamic_loss_scale
from optaxx._precision.guards.skipping import skip_nonfinite
from optaxx._precision.master import master_weights
from optaxx._rules.adam import scale_by_adam
from optaxx._rules.adamax import scale_by_adamax
from optaxx._rules.clipping import clip_by_global_norm
from optaxx._rules.decay import add_decay
from optaxx._rules.learning_rate import scale_by_learning_rate
from optaxx._rules.moments import bias
from optaxx._rules.radam import rectifier
from optaxx._state.classes import AccumulateState, LossScaleState
from optaxx._state.wrapping import Optimizer, Transformation, as_inner, transformation
from optaxx._trees import masks, paths
from optaxx._trees.masks import Mask
from optaxx._types import Scalar, T, Tree
from optaxx._weights.lookahead import lookahead
from optaxx.recipes._deberta_schedules import multiplier

OPT_TYPES = ("adam", "admax", "adamax")
_NO_DECAY = r"bias|LayerNorm.weight|(^|\.)scale$"


def deberta(
    total_steps: int,
    *,
    learning_rate: float = 5e-5,
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    epsilon: float = 1e-6,
    weight_decay: float = 0.01,
    max_grad_norm: float = 1.0,
    opt_type: str = "adam",
    with_radam: bool = False,
    lr_schedule: str = "warmup_linear",
    warmup_proportion: float = 0.1,
    lr_schedule_ends: float = 0.0,
    fp16: bool = False,
    loss_scale: float = 16384.0,
    scale_steps: int = 250,
    lookahead_k: int = -1,
    lookahead_alpha: float = 0.5,
    no_decay: Mask = None,
    accumulation_steps: int = 1,
) -> optax.GradientTransformationExtraArgs:
    """The optimizer of DeBERTa 0.1.13, with keywords named as its flags.

    It clips, takes an Adam or Adamax step without bias correction, decays, and looks ahead.
    Non-finite steps are skipped. Differentiate `scale_loss(loss, opt_state)`.

    It is tested against recorded runs of the original, and departs from it in these ways:

    - After `total_steps` it holds the last rate, where the original restarts its warmup.
    - It goes on where the original crashes: in RAdam late in a run or with `adam_beta2=0`, in a
      cyclic schedule under 4 steps, and on a model with one tensor.
    - It skips an overflowing batch. To retry it, loop while `metrics(state)["skipped"]`.
    - It uses the current loss scale even for a loss of 0, and that scale stops at 2^126.
    - It also exempts leaves named `scale`, and Equinox's norm layers, from decay.
    - It raises where `lr_schedule_ends` would have no effect, and takes `adamax` for `admax`.
    - It leaves casting the model to float16 to you.

    Accumulate with `accumulation_steps`, not with `optax.MultiSteps` around the recipe.

    Paper: He et al., [DeBERTa](https://arxiv.org/abs/2006.03654), 2021.

    Args:
        total_steps: The updates in the run. The last rate is held after them; at most 0
            means a constant rate.
        learning_rate: The peak rate.
        adam_beta1: The first moment's rate.
        adam_beta2: The second moment's rate.
        epsilon: Added to the denominator.
        weight_decay: Decoupled decay; at most 0 means none.
        max_grad_norm: The limit of the global norm; at most 0 means none.
        opt_type: `"adam"`, or `"admax"` (also spelt `"adamax"`).
        with_radam: Multiply the rate by RAdam's factor, which is 0 for the first steps.
        lr_schedule: `"warmup_"` and one of `linear`, `linear_shift`, `cosine`,
            `linear_cosine`, `cyclic_linear_cosine` and `constant`.
        warmup_proportion: A share of `total_steps`, or from 1 up a number of steps.
        lr_schedule_ends: The last rate, as a share of `learning_rate`.
        fp16: Scale the loss, and keep master copies of half-precision weights.
        loss_scale: The first loss scale.
        scale_steps: The scale doubles after more than this many good steps.
        lookahead_k: Lookahead's period; at most 0 means none.
        lookahead_alpha: The share of each period's progress that is kept.
        no_decay: A mask of the leaves that do not decay, in place of biases and norm scales.
        accumulation_steps: Average this many calls' gradients into one update.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range.

    Examples:
        >>> tx = deberta(1000, fp16=True, opt_type="admax", lookahead_k=5)
        >>> print(optaxx.metrics(tx.init({"kernel": jnp.ones(2, jnp.float16)}))["loss_scale"])
        16384.0
    """
    total = int(check_integer("total_steps", total_steps, at_least=-(2**31)))
    peak = check_number("learning_rate", learning_rate, at_least=0)
    b1 = check_decay_rate("adam_beta1", adam_beta1)
    b2 = check_decay_rate("adam_beta2", adam_beta2)
    eps = check_number("epsilon", epsilon, at_least=0)
    decay = max(check_number("weight_decay", weight_decay), 0)
    limit = check_number("max_grad_norm", max_grad_norm, below=None)
    period = check_integer("lookahead_k", lookahead_k, at_least=-(2**31))
    alpha = check_number("lookahead_alpha", lookahead_alpha, at_least=0, at_most=1)
    first_scale = check_number("loss_scale", loss_scale, at_least=2.0**-126, at_most=2.0**126)
    patience = int(check_integer("scale_steps", scale_steps, at_least=0))
    calls = int(check_integer("accumulation_steps", accumulation_steps, at_least=1))
    rectify = check_boolean("with_radam", with_radam)
    fp16 = check_boolean("fp16", fp16)
    share = multiplier(
        lr_schedule,
        total,
        float(check_number("warmup_proportion", warmup_proportion)),
        float(check_number("lr_schedule_ends", lr_schedule_ends, at_least=0)),
    )

    def rate(count: ArrayLike) -> Scalar:
        t = jnp.asarray(count, float) + 1
        return (
            peak * share(jnp.asarray(count)) * (rectifier(b2, t, 4) / bias(b1, t) if rectify else 1)
        )

    if check_choice("opt_type", str(opt_type).lower(), OPT_TYPES) == "adam":
        rule = scale_by_adam(b1, b2, eps, bias_correction=False)
    else:
        rule = scale_by_adamax(b1, b2, eps, eps_placement="denominator", bias_correction=False)
    tx = optax.chain(
        clip_by_global_norm(limit) if limit > 0 else optax.identity(),
        rule,
        add_decay(decay, mask=_decay_mask(masks.check("no_decay", no_decay))),
        scale_by_learning_rate(rate),
    )
    if period > 0:
        tx = lookahead(tx, period, alpha)
    if calls > 1:
        tx = accumulate(tx, calls)
    if fp16:
        tx = _loss_scale(master_weights(tx), first_scale, (patience + 1) * calls)
    else:
        tx = skip_nonfinite(tx)
    return _saved_as_multisteps(tx) if calls > 1 else tx


def _saved_as_multisteps(tx: Transformation) -> Transformation:
    """In the saved format, the recipe's window is a state of `optax.MultiSteps`."""
    inner = as_inner("tx", tx)

    def swap(kind: type[T], fn: Callable[[T], Tree], state: Tree) -> Tree:
        def is_kind(x: Tree) -> bool:
            return isinstance(x, kind)

        return jax.tree.map(lambda x: fn(x) if is_kind(x) else x, state, is_leaf=is_kind)

    def saved(x: AccumulateState) -> Tree:
        return optax.MultiStepsState._make([x.phase, x.count, x.inner_state, x.mean, ()])

    def opened(x: optax.MultiStepsState) -> Tree:
        phase = jnp.asarray(x.mini_step)
        count = jnp.asarray(x.gradient_step)
        return AccumulateState(
            phase, count, phase.astype(jnp.float32), x.acc_grads, x.inner_opt_state
        )

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra: object
    ) -> tuple[Tree, Tree]:
        if extra.pop("weight", None) is not None:
            raise ValueError(
                "DeBERTa's microbatches count equally, so it takes no weight. Leave that out, or "
                "use optaxx.accumulate in a chain of your own."
            )
        out, new = inner.update(
            updates, swap(optax.MultiStepsState, opened, state), params, **extra
        )
        return out, swap(AccumulateState, saved, new)

    return transformation(lambda params: swap(AccumulateState, saved, inner.init(params)), update)


def _loss_scale(
    inner: Optimizer, first: Scalar, interval: int
) -> optax.GradientTransformationExtraArgs:
    """Returns the original scaler. It has no ceiling, and does not count its first step."""
    tx = dynamic_loss_scale(
        inner, growth_interval=min(interval, 2**31 - 1), min_scale=1.0, max_scale=2.0**126
    )
    scaler = as_inner("scaler", tx)

    def init(params: Tree) -> LossScaleState:
        state = cast(LossScaleState, scaler.init(params))
        return state._replace(loss_scale=jnp.float32(first), good_steps=jnp.int32(-1))

    def update(
        updates: Tree, state: LossScaleState, params: Tree = None, **extra: object
    ) -> tuple[Tree, LossScaleState]:
        out, new = scaler.update(updates, state, params, **extra)
        assert isinstance(new, LossScaleState)
        floor = jnp.where(new.skip_state.skipped, 1, 0)  # Even for a scale that began below it.
        return out, new._replace(loss_scale=jnp.maximum(new.loss_scale, floor))

    return transformation(init, update)


def _decay_mask(no_decay: Mask) -> Mask:
    def decays(params: Tree) -> Tree:
        exempt = _exempt(params) if no_decay is None else masks.select("no_decay", no_decay, params)
        return masks.as_tree([not flag for flag in exempt], params)

    return decays


def _exempt(params: Tree) -> list[bool]:
    """Biases and norm scales: by the original's patterns, and as Flax and Equinox name them.

    Equinox calls a norm's scale `weight`. It is told by its layer's class, because the
    original does decay a dict's `layer_norm.weight`.
    """
    norms = paths.equinox_layers(params, "Norm")
    return [
        path[:-1] in norms or bool(re.search(_NO_DECAY, paths.dotted(path)))
        for path, _ in paths.flatten(params)
    ]
