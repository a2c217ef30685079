"""The two public functions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

from optaxx._arguments import check_boolean, check_choice
from optaxx._state.base import check_state
from optaxx._trees import paths
from optaxx._trees.masks import Mask
from optaxx._types import T, Tree
from optaxx.interop import _export, _import, _migrations, _native, _refitting
from optaxx.interop._conventions import CONVENTIONS
from optaxx.interop._layouts import Convert
from optaxx.interop._matching import Options
from optaxx.interop._report import Report
from optaxx.interop._run import Rates
from optaxx.interop._theirs import Names, Saved


def export_state(
    opt_state: Tree,
    params: Tree,
    convention: str,
    *,
    strict: bool = True,
    like: Saved | None = None,
    learning_rate: Rates | None = None,
    names: Names = None,
    transpose: Mask = None,
    layout: Convert | None = None,
    weights: Mapping[str, object] | None = None,
    rule: str | None = None,
    betas: tuple[float, float] | None = None,
    momentum: float | None = None,
) -> Any:  # noqa: ANN401
    """The state as named arrays, to save or to hand to another framework.

    `"optaxx"` is the whole state, versioned, and takes none of the keywords. The other conventions
    hold the moments and the step, and with PyTorch's scaler, the loss scale.

    They hold momentum, Adam, AdamW, LAMB and Adamax. PyTorch and Paddle also take RAdam and
    Adagrad, and only PyTorch takes row-wise Adagrad and Muon. Narrow state is exported as float32.
    Every shard must be in this process.

    Args:
        opt_state: The state of the whole optimizer, ours or stock optax's.
        params: The parameters.
        convention: `"optaxx"`, `"torch"`, `"paddle"` or `"popart"`.
        strict: If false, what the other side cannot hold is dropped, and one warning lists it.
        like: A template: their optimizer's `state_dict()`. For PyTorch it may also be a list of
            those, or a mapping with the keys `optimizer`, `scheduler` and `scaler`. The result
            takes its form and keeps its settings. PyTorch's `load_state_dict` needs this. The
            list may hold what FBGEMM's `get_optimizer_state()` gives.
        learning_rate: Your rate or schedule, or a list with one for each of their groups. It sets
            the template's rate and scheduler for the next step. That scheduler must tick once a
            step. This is checked, unless the template has taken no step.
        names: A mapping or a function from their parameter names to our paths. For a PyTorch
            optimizer that has no names, a list of names in the order of its parameters.
        transpose: A mask of the matrices that they store the other way round, or `False` for none.
            If a matrix is square, this or `layout` is required.
        layout: In place of those two, a function from a dictionary of their arrays to a tree like
            `params`. It may only move entries, as by reshaping, splitting or stacking. The same
            function serves both directions.
        weights: Their parameters by name. Only shapes and strides are read. Pass them if the
            template has no state yet, or if `layout` reads parameters that have none.
        rule: `"adamax"` or `"radam"` if a stock optax rule is that. Their states look like Adam's.
        betas: `(b1, b2)` of a stock optax rule, whose state does not hold them.
        momentum: Your SGD's momentum, which no state holds, to be checked against theirs.

    Returns:
        A dictionary of NumPy arrays, or with `like`, something of its form.

    Raises:
        ValueError: If the other side has no such rule, or the names or shapes do not fit. Also if
            state would be lost, or the template has other settings or a rate that is out of date.

    Examples:
        >>> w = {"w": jnp.ones(2)}
        >>> print(*export_state(optaxx.adam().init(w), w, "popart"))
        Accl1___w Accl2___w Step___w
    """
    check_state(opt_state)
    options = Options(names, transpose, layout, weights, rule, betas, momentum)
    report = Report(strict=check_boolean("strict", strict))
    if _is_native(convention, like=like, learning_rate=learning_rate, **vars(options)):
        return _native.export(opt_state)
    out = _export.export(opt_state, params, convention, options, like, learning_rate, report)
    report.close()
    return out


def import_state(
    saved: Saved,
    opt_state: T,
    params: Tree,
    convention: str,
    *,
    strict: bool = True,
    step: int | None = None,
    names: Names = None,
    transpose: Mask = None,
    layout: Convert | None = None,
    weights: Mapping[str, object] | None = None,
    rule: str | None = None,
    betas: tuple[float, float] | None = None,
    momentum: float | None = None,
) -> T:
    """Fills a state from what `export_state` or another framework saved.

    From another framework it sets the moments and every step count, those of schedules too, and
    the loss scale if a scaler comes with them. The rest, such as master weights, stays as it is.
    PyTorch's scheduler must agree with its optimizer's step, but for the steps that the scaler may
    have skipped.

    Names, shapes and types are checked, but not values. A value of another dtype is kept if it
    converts exactly. With `strict=False`:

    - An array that changed along one axis keeps its first entries. If it changed along two, it
      starts afresh, and so do the arrays that belong with it.
    - Under Adam, a new weight starts from a typical second moment.
    - The steps that a deferred optimizer owes go along when a table is resized, or its group is
      split. Where they cannot, it raises, and says to call `catch_up` first.

    TorchRec calls every rule's first slot `momentum1`. That is read as Adam's mean if a second
    moment is beside it, as a momentum if it has a negative entry, and otherwise as Adagrad's sum.
    A `ShardedTensor` must have all its shards in this process, and a `DTensor` is gathered from
    all. Complex moments are refused. PopART's velocity must be in its `Separate` layout.
    Paddle's `LR_Scheduler` entry and `multi_precision` state are not read.

    Args:
        saved: An export, or their saved state in any form that `like` takes in `export_state`.
        opt_state: A state to fill, such as `tx.init(params)`.
        params: The parameters that go with `opt_state`.
        convention: `"optaxx"`, `"torch"`, `"paddle"` or `"popart"`.
        strict: If false, the model and the optimizer may have changed. What fits is kept, and
            one warning lists what was dropped, cast, resized or started afresh.
        step: The steps taken. Needed where `saved` has no count (SGD), where its counts
            disagree, and where Paddle's powers have underflowed.
        names: As in `export_state`.
        transpose: As in `export_state`.
        layout: As in `export_state`.
        weights: As in `export_state`.
        rule: As in `export_state`.
        betas: As in `export_state`.
        momentum: As in `export_state`.

    Returns:
        A state like `opt_state`, with its sharding.

    Raises:
        ValueError: Listing every missing, surplus or misshapen entry; for an unknown format
            version; if the step cannot be told; or if a setting would change what the moments
            mean. With `strict=False`, if nothing fits or the export is damaged.

    Examples:
        >>> w = {"kernel": jnp.ones(2)}
        >>> saved = {"Accl1___W": [0.1, 0.2], "Accl2___W": [0.3, 0.4], "Step___W": 7.0}
        >>> state = import_state(saved, optaxx.adam().init(w), w, "popart", names={"W": "kernel"})
        >>> print(optaxx.metrics(state)["step"])
        7
    """
    check_state(opt_state)
    if not isinstance(saved, Mapping | list | tuple if convention == "torch" else Mapping):
        raise TypeError(f"saved must be a mapping, got {type(saved).__name__}.")
    options = Options(names, transpose, layout, weights, rule, betas, momentum)
    report = Report(strict=check_boolean("strict", strict))
    if _is_native(convention, step=step, **vars(options)):
        arrays = _native.read(cast(Mapping[str, object], saved))
        arrays = _migrations.migrated(arrays, _native.places(opt_state))
        arrays = arrays if strict else _refitting.refit(arrays, opt_state, params, report)
        state = _native.restore(arrays, opt_state)
    else:
        state = _import.restore(saved, opt_state, params, convention, options, step, report)
    report.close()
    return state


def _is_native(convention: str, **options: object) -> bool:
    if check_choice("convention", convention, ["optaxx", *CONVENTIONS]) != "optaxx":
        return False
    given = [name for name, value in options.items() if value is not None]
    if given:
        raise ValueError(f'The "optaxx" convention takes no {paths.preview(given)}.')
    return True
