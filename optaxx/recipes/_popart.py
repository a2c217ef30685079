"""PopART's optimizers, and the ones that PaddlePaddle's IPU bridge builds from them."""

from __future__ import annotations

from typing import TypedDict, Unpack

import jax
import jax.numpy as jnp
import optax

from optaxx._arguments import check_choice, check_decay_rate, check_number, check_schedule, is_zero
from optaxx._rules.adam import scale_by_adam
from optaxx._rules.adamax import scale_by_adamax
from optaxx._rules.decay import add_decay
from optaxx._rules.learning_rate import scale_by_learning_rate
from optaxx._rules.momentum import scale_by_momentum
from optaxx._rules.trust_ratio import scale_by_trust_ratio
from optaxx._state.checks import forgotten_calls
from optaxx._state.classes import StaticScaleState
from optaxx._state.wrapping import Transformation, as_inner, scale, transformation
from optaxx._types import Scalar, Tree

_MODES = ("SGD", "Adam", "AdamNoBias", "AdaMax", "Lamb", "LambNoBias")
_COMMON = ("lr", "weight_decay", "loss_scaling")


class _Settings(TypedDict, total=False):
    lr: optax.ScalarOrSchedule
    weight_decay: Scalar
    loss_scaling: Scalar
    momentum: Scalar
    dampening: Scalar
    nesterov: bool
    velocity_scaling: Scalar
    weight_decay_mode: str
    beta1: Scalar
    beta2: Scalar
    eps: Scalar
    max_weight_norm: Scalar


_SGD = ("momentum", "dampening", "nesterov", "velocity_scaling")
_ADAM = ("weight_decay_mode", "beta1", "beta2", "eps", "max_weight_norm")


def popart(mode: str, **settings: Unpack[_Settings]) -> optax.GradientTransformationExtraArgs:
    """An optimizer of PopART 3.4.0. Its formulas were read from the source, and not run.

    `"sgd"`, `"adam"` and `"lamb"` are what PaddlePaddle's IPU bridge builds.

    | Mode | Settings and their defaults |
    |---|---|
    | all | `lr=0.1` (or a schedule), `weight_decay=0`, `loss_scaling=1` |
    | SGD | `momentum=0`, `dampening=0`, `nesterov=False`, `velocity_scaling=1` |
    | the others | `beta1=0.9`, `beta2=0.999`, `eps=1e-6`, `max_weight_norm=10` |
    | | `weight_decay_mode="Decay"` (decoupled) or `"L2Regularization"` |

    Gradients are those of the loss times `loss_scaling`, which `scale_loss` gives. A
    `max_weight_norm` of 0 turns LAMB into Adam.

    Unlike the bridge, this takes names in any case, and gives an unset attribute PopART's default.
    The bridge's `epsilon` is `eps` here. Unlike PopART, it refuses betas of 1 or more, takes a
    constant rate of 0, and stores the velocity as in the `Separate` layout.

    Args:
        mode: SGD, Adam, AdamNoBias, AdaMax, Lamb or LambNoBias, in any letter case.
        **settings: See the table.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: For an unknown mode or setting, or one out of range.

    Examples:
        >>> tx, w = popart("lamb", lr=0.5), jnp.array([100.0])
        >>> print(tx.update(w, tx.init(w), w)[0])
        [-5.]
    """
    mode = _any_case("mode", mode, _MODES)
    for key in settings:
        check_choice(
            f"A setting of mode {mode!r}", key, _COMMON + (_SGD if mode == "SGD" else _ADAM)
        )
    rate = settings.get("lr", 0.1)
    check_schedule("lr", rate)
    decay = add_decay(check_number("weight_decay", settings.get("weight_decay", 0), at_least=0))
    loss_scaling = check_number("loss_scaling", settings.get("loss_scaling", 1), above=0)
    rules = _sgd(decay, settings) if mode == "SGD" else _adam(mode, decay, settings)
    return optax.chain(_static_loss_scale(loss_scaling), *rules, scale_by_learning_rate(rate))


def _sgd(decay: Transformation, settings: _Settings) -> list[Transformation]:
    momentum = settings.get("momentum", 0.0)
    dampening = settings.get("dampening", 0.0)
    factor = check_number("velocity_scaling", settings.get("velocity_scaling", 1), above=0)
    nesterov = settings.get("nesterov", False)
    rule = scale_by_momentum(momentum, nesterov=nesterov, dampening=dampening)
    if is_zero(momentum):  # No velocity to keep, but dampening still applies.
        rule = scale(1 - dampening)
    return [decay, scale(factor), rule, scale(1 / factor)]


def _adam(mode: str, decay: Transformation, settings: _Settings) -> list[Transformation]:
    b1 = check_decay_rate("beta1", settings.get("beta1", 0.9))
    b2 = check_decay_rate("beta2", settings.get("beta2", 0.999))
    eps = check_number("eps", settings.get("eps", 1e-6), above=0)
    cap = check_number(
        "max_weight_norm", settings.get("max_weight_norm", 10), at_least=0, below=None
    )
    weight_decay_mode = settings.get("weight_decay_mode", "Decay")
    if mode == "AdaMax":
        rule = scale_by_adamax(b1, b2, eps, eps_placement="denominator")
    else:
        rule = scale_by_adam(b1, b2, eps, bias_correction="NoBias" not in mode)
    how = _any_case("weight_decay_mode", weight_decay_mode, ("Decay", "L2Regularization"))
    rules = [rule, decay] if how == "Decay" else [decay, rule]
    if "Lamb" in mode and not is_zero(cap):
        rules.append(scale_by_trust_ratio(max_weight_norm=cap))
    return rules


def _static_loss_scale(loss_scaling: Scalar) -> optax.GradientTransformationExtraArgs:
    """Unscales, and keeps the scale where `scale_loss` finds it."""
    if is_zero(loss_scaling - 1):
        return scale(1.0)
    unscale = as_inner("unscale", scale(1 / loss_scaling))
    fixed = None if isinstance(loss_scaling, jax.Array) else loss_scaling

    def init(params: Tree) -> StaticScaleState:
        return StaticScaleState(jnp.array(loss_scaling, jnp.float32))

    def update(
        updates: Tree, state: StaticScaleState, params: Tree = None, **extra: object
    ) -> tuple[Tree, StaticScaleState]:
        forgotten_calls.require_scaled(updates, params, state.loss_scale, fixed)
        return unscale.update(updates, optax.EmptyState(), params)[0], state

    return transformation(init, update)


def _any_case(name: str, value: object, choices: tuple[str, ...]) -> str:
    spelt = {choice.lower(): choice for choice in choices}
    return check_choice(name, spelt.get(str(value).lower(), value), choices)
