"""Matching our moments with another framework's, by name."""

import collections
import warnings
from collections.abc import Mapping
from typing import NamedTuple, TypedDict, cast

import jax
import jax.numpy as jnp
import numpy as np

from optaxx._foundations import checks, masks, paths
from optaxx._foundations.dtypes import wide_dtype
from optaxx._foundations.masks import Mask
from optaxx._foundations.types import T, Tree
from optaxx.interop import _moments, _steps, _torch
from optaxx.interop._arrays import require_fit, to_numpy
from optaxx.interop._conventions import CONVENTIONS, MOMENTS
from optaxx.interop._torch import Names

_SCHEDULER = "LR_Scheduler"  # Paddle's. Its index need not count steps, so it is not read.


class Options(TypedDict):
    """The keywords that go the same way in both directions."""

    transpose: Mask
    rule: str | None
    betas: _steps.Betas


class _Entry(NamedTuple):
    """Where one of their arrays belongs."""

    path: str
    slot: str
    moments: _moments.Moments
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the parameter, as they store it."""
        shape = next(iter(self.moments.arrays.values())).shape
        return shape[::-1] if self.transposed else shape


def export(
    opt_state: Tree,
    params: Tree,
    convention: str,
    like: Mapping[str, object] | None,
    names: Names,
    options: Options,
) -> dict[str, object]:
    _moments.require_settled(opt_state)
    numbered = {}
    if nested := _torch.as_nested(like if convention == "torch" else None):
        numbered, names = _torch.parameter_names(nested, names)
    flat = {}
    for key, entry in _entries(opt_state, params, convention, names, **options).items():
        moments = entry.moments
        dtype = wide_dtype(next(iter(moments.arrays.values())))
        if entry.slot in MOMENTS:
            x = np.asarray(moments.arrays[entry.slot], dtype)
            flat[key] = to_numpy(x.T if entry.transposed else x)
        else:
            flat[key] = _steps.encode(
                entry.slot, int(cast(jax.Array, moments.count)), moments.betas, entry.shape, dtype
            )
    if nested:
        return _torch.nest(flat, nested, numbered)
    return flat | {key: value for key, value in (like or {}).items() if key == _SCHEDULER}


def restore(
    saved: Mapping[str, object],
    opt_state: T,
    params: Tree,
    convention: str,
    step: int | None,
    names: Names,
    options: Options,
) -> T:
    if nested := _torch.as_nested(saved if convention == "torch" else None):
        numbered, names = _torch.parameter_names(nested, names)
        saved = _torch.flatten(nested, numbered)
    entries = _entries(opt_state, params, convention, names, **options)
    arrays = {key: to_numpy(saved[key]) for key in entries if key in saved}
    moments = {key: entry for key, entry in entries.items() if entry.slot in MOMENTS}
    require_fit(
        (key for key in (entries if step is None else moments) if key not in saved),
        (key for key in saved if key not in entries and key != _SCHEDULER),
        (
            f"{key} is {x.dtype}{list(x.shape)}, not float{list(moments[key].shape)}"
            + (" (see transpose)" if x.ndim == 2 and x.T.shape == moments[key].shape else "")
            for key, x in arrays.items()
            if key in moments
            and (x.shape != moments[key].shape or not jnp.issubdtype(x.dtype, jnp.inexact))
        ),
    )
    step = _step(entries, arrays) if step is None else int(checks.integer("step", step, at_least=0))
    new = collections.defaultdict(dict)
    for key, entry in moments.items():
        new[entry.path][entry.slot] = arrays[key].T if entry.transposed else arrays[key]
    opt_state = _moments.replace(opt_state, new)
    return opt_state if step is None else _moments.set_step(opt_state, step)


def _entries(
    opt_state: Tree,
    params: Tree,
    convention: str,
    names: Names,
    *,
    transpose: Mask,
    rule: str | None,
    betas: _steps.Betas,
) -> dict[str, _Entry]:
    """Every array that the other side should have, by its key."""
    if names is not None and not isinstance(names, Mapping):
        raise TypeError(
            "names must map their names to our paths. A list fits only a PyTorch state_dict."
        )
    weights, theirs = (paths.named(params), {path: name for name, path in (names or {}).items()})
    if unknown := [path for path in theirs if path not in weights]:
        raise ValueError(
            f"names has {paths.preview(unknown)}, but the paths are {paths.preview(weights)}."
        )
    distinct = {theirs.get(path, path) for path in weights}
    if len(distinct) < len(weights) or len(theirs) < len(names or {}):
        raise ValueError("names must pair each of their parameters with one of ours.")
    flags = masks.select("transpose", False if transpose is None else transpose, params)
    flipped = {
        paths.dotted(p) for (p, _), flag in zip(paths.flatten(params), flags, strict=True) if flag
    }
    if deep := [path for path in sorted(flipped) if np.ndim(weights[path]) > 2]:
        raise ValueError(f"transpose is for matrices, but selects {paths.preview(deep)}.")
    entries = {}
    for path, moments in _moments.find(opt_state, rule, betas).items():
        if path not in weights:
            raise ValueError(f"opt_state has moments for {path!r}, which is not in params.")
        if moments.rule not in CONVENTIONS[convention]:
            raise ValueError(
                f"The convention for {convention} has no {moments.rule}, which {path!r} uses."
            )
        if (
            any(x.shape != np.shape(weights[path]) for x in moments.arrays.values())
            and moments.rule == "adagrad"
        ):
            raise ValueError(f"{convention} has no row-wise adagrad, which {path!r} uses.")
        for slot, pattern in CONVENTIONS[convention][moments.rule].items():
            entries[pattern.format(theirs.get(path, path))] = _Entry(
                path, slot, moments, path in flipped
            )
    return entries


def _step(entries: dict[str, _Entry], arrays: dict[str, np.ndarray]) -> int | None:
    counts = {
        key: _steps.decode(entry.slot, key, arrays[key], entry.moments.betas)
        for key, entry in entries.items()
        if entry.slot not in MOMENTS
    }
    if not counts:
        message = "saved has no step count, so a schedule would not resume. Pass step=."
        warnings.warn(message, stacklevel=4)
        return None
    known = {count: key for key, count in counts.items() if count is not None}
    if not known:
        raise ValueError("The saved powers have underflowed, so the step is lost. Pass step=.")
    if len(known) > 1:
        listed = ", ".join(f"{count} in {key!r}" for count, key in known.items())
        raise ValueError(f"The saved steps disagree: {listed}. We keep one count; pass step=.")
    return next(iter(known))
