"""Another framework's saved run, in one form whatever form it came in."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

from optaxx.interop._arrays import tensor_shape

Settings: TypeAlias = Mapping[str, object]
Saved: TypeAlias = Settings | Sequence[Settings]
Names: TypeAlias = Mapping[str, str] | Sequence[str] | Callable[[str], str] | None


class Group(NamedTuple):
    """Some of their parameters, by name, and settings such as `lr` and `betas`."""

    names: list[str]
    settings: Settings


@dataclasses.dataclass(frozen=True)
class Theirs:
    """Their optimizer's state, and whatever came with it."""

    arrays: Settings  # By the keys of `_conventions`.
    groups: Sequence[Group] = ()
    scheduler: Settings | None = None
    scaler: Settings | None = None


def number(settings: Settings, key: str, default: float | None = None) -> float:
    """Returns one of their settings, which may be a tensor."""
    value = settings.get(key, default)
    if value is None:
        raise ValueError(f"Expected {key!r} beside {', '.join(map(repr, settings))}.")
    try:
        return float(cast(float, value))
    except (TypeError, ValueError) as error:
        raise ValueError(f"Their {key!r} must be a number, got {value!r}.") from error


def typed_as(old: object, value: float) -> object:
    """Returns a new setting as a tensor if the old was one, as a compiled step needs it to be."""
    new_full = getattr(old, "new_full", None)
    return new_full(tensor_shape(old), value) if new_full else value
