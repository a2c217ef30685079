"""Pairing our moments with the keys of another framework."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np

from optaxx._trees import paths
from optaxx._trees.masks import Mask
from optaxx._types import Shape, Tree
from optaxx.interop import _moments, _paddle, _torch
from optaxx.interop._arrays import shape_of
from optaxx.interop._conventions import CONVENTIONS, MOMENTS, owner
from optaxx.interop._layouts import Convert, Layout, Rearranging, Renaming
from optaxx.interop._moments import Moments
from optaxx.interop._report import Report
from optaxx.interop._steps import Betas
from optaxx.interop._theirs import Names, Saved, Settings, Theirs


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords that mean the same in both directions."""

    names: Names
    transpose: Mask
    layout: Convert | None
    weights: Settings | None
    rule: str | None
    betas: Betas


class Entry(NamedTuple):
    """What one of their keys holds."""

    name: str  # Of their parameter.
    slot: str
    moments: Moments  # Of a parameter of ours that it goes to.


class Match(NamedTuple):
    theirs: Theirs
    layout: Layout
    ours: dict[str, Moments]  # By path.
    entries: dict[str, Entry]  # Every key that they should have.


def match(
    saved: Saved, opt_state: Tree, params: Tree, convention: str, options: Options, *, strict: bool
) -> Match:
    """Reads their state or template, and says where each of our moments is in it."""
    theirs, weights = _read(saved, convention, options.names), paths.named(params)
    ours = _moments.find(opt_state, options.rule, options.betas)
    for path, moments in ours.items():
        _require_held(convention, path, moments, weights.get(path))
    layout = _layout(theirs, convention, params, ours, options, strict=strict)
    if strict and (left := [path for path in ours if path not in layout.sources]):
        raise ValueError(f"layout gives no {paths.preview(left)}.")
    entries = {
        pattern.format(name): Entry(name, slot, moments)
        for path, moments in ours.items()
        for name in layout.sources.get(path, ())
        for slot, pattern in CONVENTIONS[convention][moments.rule].items()
    }
    return Match(theirs, layout, ours, entries)


def compare_betas(found: Match, report: Report) -> None:
    ours = {entry.name: entry.moments.betas for entry in found.entries.values()}
    for group in found.theirs.groups:
        theirs = [float(x) for x in cast(Sequence[float], group.settings.get("betas", ()))]
        for betas in filter(None, map(ours.get, group.names) if theirs else ()):
            if not np.allclose(betas, theirs, rtol=0, atol=1e-7):
                report.say(
                    f"Their betas are {_shown(theirs)}, but ours are {_shown(betas)}. The moments "
                    "are moved as they are, so the two runs will differ."
                )


def misshapen(key: str, got: Shape, wanted: Shape) -> str:
    """The end of a line for `require_fit`."""
    hint = " (see transpose)" if len(got) == 2 and got[::-1] == wanted else ""
    return f"{key}{list(got)}, not float{list(wanted)}{hint}"


def _shown(betas: Sequence[float]) -> str:
    return f"({betas[0]:.7g}, {betas[1]:.7g})"


def _read(saved: Saved, convention: str, names: Names) -> Theirs:
    if convention == "torch":
        theirs = _torch.read(saved, names)
    elif isinstance(saved, Mapping):
        theirs = _paddle.read(saved) if convention == "paddle" else Theirs(saved)
    else:
        raise TypeError(f"A state of {convention} must be a mapping, got {type(saved).__name__}.")
    if isinstance(names, Sequence) and not theirs.groups:
        raise TypeError(
            "names must map their names to our paths. A list fits only a PyTorch state_dict."
        )
    return theirs


def _require_held(convention: str, path: str, moments: Moments, weight: object) -> None:
    arrays = moments.arrays.values()
    if weight is None:
        raise ValueError(f"opt_state has moments for {path!r}, which is not in params.")
    if moments.rule not in CONVENTIONS[convention]:
        raise ValueError(
            f"The convention for {convention} has no {moments.rule}, which {path!r} uses."
        )
    if moments.rule == "adagrad" and any(x.shape != shape_of(weight) for x in arrays):
        raise ValueError(f"{convention} has no row-wise adagrad, which {path!r} uses.")
    if any(map(jnp.iscomplexobj, arrays)):
        raise ValueError(
            f"{path!r} is complex. Its moments mean something else in {convention}, which takes "
            "the real and the imaginary part as two weights."
        )


def _layout(
    theirs: Theirs,
    convention: str,
    params: Tree,
    ours: dict[str, Moments],
    options: Options,
    *,
    strict: bool,
) -> Layout:
    shapes = {
        found[0]: shape_of(x)
        for key, x in theirs.arrays.items()
        if (found := owner(convention, str(key))) and found[1] in MOMENTS
    } | {name: shape_of(x) for name, x in (options.weights or {}).items()}
    names, listed = options.names, [name for group in theirs.groups for name in group.names]
    numbered = isinstance(names, Sequence) or (
        isinstance(names, Mapping) and any(isinstance(key, int) for key in names)
    )
    if options.layout is not None:
        if options.transpose is not None or (names is not None and not numbered):
            raise ValueError("layout takes the place of transpose, and of names that are renamed.")
        return Rearranging(params, options.layout, shapes, {k: x.rule for k, x in ours.items()})
    if callable(names):
        if not (known := [*listed, *shapes]):
            raise ValueError("A function as names needs their names: pass like= or weights=.")
        renamed, strict = {name: names(name) for name in known}, False  # It may name any leaf.
    elif numbered and names:
        renamed = {x: x for x in (names.values() if isinstance(names, Mapping) else names)}
    else:
        renamed = cast(Mapping[str, str], names or {})
    weights = paths.named(params)
    renamed = {name: path for name, path in renamed.items() if strict or path in weights}
    return Renaming(params, renamed, options.transpose)
