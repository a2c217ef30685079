"""Flags as data, read alike from a command line and from a config file."""

import argparse
import difflib
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Unpack

from optaxx._arguments import Bounds, check_choice, check_integer, check_number

Args = argparse.Namespace | Mapping[str, object]


class Flag(NamedTuple):
    convert: Callable[[object], object]  # Raises ValueError or TypeError.
    default: object
    help: str
    off: int | None = None  # The value that turns it off, if it is on by default.


def boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "t", "yes", "y", "on", "1"):
        return True
    if word in ("false", "f", "no", "n", "off", "0"):
        return False
    raise ValueError(f"the value must be true or false, got {value!r}.")


def real(**bounds: Unpack[Bounds]) -> Callable[[object], float]:
    return lambda value: float(check_number("the value", _float(value), **bounds))


def whole(at_least: int = -(2**31)) -> Callable[[object], int]:
    return lambda value: int(check_integer("the value", _float(value), at_least=at_least))


def one_of(choices: tuple[str, ...]) -> Callable[[object], str]:
    return lambda value: check_choice("the value", str(value).strip().lower(), choices)


def add(parser: argparse.ArgumentParser, title: str, flags: dict[str, Flag]) -> None:
    """Adds each flag as it is spelt, and with hyphens and underscores throughout."""
    group = parser.add_argument_group(title)
    for name, flag in flags.items():
        spellings = dict.fromkeys([name, name.replace("_", "-"), name.replace("-", "_")])
        bare = flag.convert is boolean
        group.add_argument(
            *(f"--{spelling}" for spelling in spellings),
            type=_for_argparse(flag.convert),
            default=flag.default,
            metavar="BOOL" if bare else "X",
            help=flag.help + ("" if flag.default is None else " (default: %(default)s)"),
            nargs="?" if bare else None,
            const=True if bare else None,
        )


def read(args: Args, flags: dict[str, Flag]) -> argparse.Namespace:
    """Returns every flag's value, under its name with underscores."""
    flags = {name.replace("-", "_"): flag for name, flag in flags.items()}
    given = _given(args, flags.keys())
    values = {}
    for name, flag in flags.items():
        value = given.get(name)
        if value is None and name in given and flag.off is not None:
            raise ValueError(
                f"{name} is null, which could mean off or the default. Write {flag.off} for off, "
                f"or leave it out for {flag.default}."
            )
        try:
            values[name] = flag.default if value is None else flag.convert(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name}: {error}") from None
    return argparse.Namespace(**values)


def _given(args: Args, names: Collection[str]) -> dict[str, object]:
    """Returns the values that `args` has, or raises if one of them would be ignored."""
    if not isinstance(args, Mapping):
        ours = {name: getattr(args, name) for name in names if hasattr(args, name)}
        if len(ours) == len(names):
            return ours  # Our flags are in its parser, so the others are the program's own.
        if not ours:
            advice = "Is the config file empty?" if args is None else "Pass the part that has them."
            raise TypeError(f"args has none of the flags {', '.join(names)}. {advice}")
        args = getattr(args, "__dict__", {}) | ours

    given: dict[str, object] = {}
    for key, value in args.items():
        name = str(key).strip().lstrip("-").replace("-", "_").lower()
        if name not in names:
            raise ValueError(
                f"{key!r} is not a flag. The nearest is {_nearest(name, names)!r}. If the config "
                f"has other settings too, pass only the section that has these: {', '.join(names)}."
            )
        if given.setdefault(name, value) is not value and given[name] != value:
            raise ValueError(f"{name} is given twice: as {given[name]!r} and {value!r}.")
    return given


def _nearest(key: str, names: Collection[str]) -> str:
    """Returns the name that has the key as its initials, or else the one that is most like it."""
    for name in names:
        if key == "".join(word[0] for word in name.split("_")):
            return name
    return difflib.get_close_matches(key, names, 1, cutoff=0)[0]


def _float(value: object) -> object:
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value  # The check that follows says that it is no number.


def _for_argparse(convert: Callable[[object], object]) -> Callable[[str], object]:
    def parse(text: str) -> object:
        try:
            return convert(text)
        except (TypeError, ValueError) as error:
            raise argparse.ArgumentTypeError(error) from None

    return parse
