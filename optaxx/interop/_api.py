"""The two public functions."""

from collections.abc import Mapping, Sequence
from typing import Any

from optaxx._foundations import checks, paths
from optaxx._foundations.masks import Mask
from optaxx._foundations.types import T, Tree
from optaxx.interop import _foreign, _native
from optaxx.interop._conventions import CONVENTIONS


def export_state(
    opt_state: Tree,
    params: Tree,
    convention: str,
    *,
    names: Mapping[str, str] | Mapping[int, str] | Sequence[str] | None = None,
    transpose: Mask = None,
    like: Mapping[str, object] | None = None,
    rule: str | None = None,
    betas: tuple[float, float] | None = None,
) -> dict[str, Any]:
    """Returns the state as NumPy arrays, by name.

    `"optaxx"` is the whole state, versioned, and takes none of the keywords. The other
    conventions hold the moments and the step, wherever they are in the chain.

    Args:
        opt_state: The state of the whole optimizer, ours or stock optax's.
        params: The parameters.
        convention: `"optaxx"`, `"torch"`, `"paddle"` or `"popart"`.
        names: Their parameter names mapped to our paths, where the two differ. For a
            PyTorch optimizer that has no names, our paths in the order of its parameters.
        transpose: A mask of the matrices that they store the other way round.
        like: Their optimizer's `state_dict()`. The result then takes its form, and keeps its
            settings: PyTorch's `load_state_dict` needs this, and Paddle's with a scheduler.
        rule: `"adamax"` or `"radam"` if a stock optax rule is that. Their states look like
            Adam's.
        betas: `(b1, b2)` of a stock optax rule, for Paddle's powers.

    Raises:
        ValueError: If the other side has no such rule, or the names do not fit.

    Examples:
        >>> w = {"w": jnp.ones(2)}
        >>> print(*export_state(optaxx.adam().init(w), w, "popart"))
        Accl1___w Accl2___w Step___w
    """
    options = _foreign.Options(transpose=transpose, rule=rule, betas=betas)
    if _is_native(convention, like=like, names=names, **options):
        return _native.export(opt_state)
    return _foreign.export(opt_state, params, convention, like, names, options)


def import_state(
    saved: Mapping[str, object],
    opt_state: T,
    params: Tree,
    convention: str,
    *,
    names: Mapping[str, str] | Mapping[int, str] | Sequence[str] | None = None,
    transpose: Mask = None,
    step: int | None = None,
    rule: str | None = None,
    betas: tuple[float, float] | None = None,
) -> T:
    """Returns `opt_state` filled from `saved`, with its sharding.

    From another framework it sets the moments and every step count, those of schedules too.
    The rest, such as master weights and the loss scale, stays as in `opt_state`.

    Args:
        saved: What `export_state` or their optimizer's `state_dict()` returned.
        opt_state: A state to fill, such as `tx.init(params)`.
        params: The parameters.
        convention: `"optaxx"`, `"torch"`, `"paddle"` or `"popart"`.
        names: As in `export_state`.
        transpose: As in `export_state`.
        step: The steps taken. Needed where `saved` has no count (SGD), where its counts
            disagree, and where Paddle's powers have underflowed.
        rule: As in `export_state`.
        betas: As in `export_state`.

    Raises:
        ValueError: Listing every missing, surplus or misshapen entry; for an unknown format
            version; or if the step cannot be told.

    Examples:
        >>> w = {"kernel": jnp.ones(2)}
        >>> saved = {"Accl1___W": [0.1, 0.2], "Accl2___W": [0.3, 0.4], "Step___W": 7.0}
        >>> state = import_state(saved, optaxx.adam().init(w), w, "popart", names={"W": "kernel"})
        >>> print(optaxx.metrics(state)["step"])
        7
    """
    if not isinstance(saved, Mapping):
        raise TypeError(f"saved must be a mapping, got {type(saved).__name__}.")
    options = _foreign.Options(transpose=transpose, rule=rule, betas=betas)
    if _is_native(convention, step=step, names=names, **options):
        return _native.restore(saved, opt_state)
    return _foreign.restore(saved, opt_state, params, convention, step, names, options)


def _is_native(convention: str, **options: object) -> bool:
    if checks.choice("convention", convention, ["optaxx", *CONVENTIONS]) != "optaxx":
        return False
    if given := [name for name, value in options.items() if value is not None]:
        raise ValueError(f'The "optaxx" convention takes no {paths.preview(given)}.')
    return True
