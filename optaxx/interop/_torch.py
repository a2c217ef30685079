"""PyTorch's nested `state_dict`, whose parameters are numbered."""

import sys
from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict, cast

import numpy as np

from optaxx.interop._arrays import require_fit

Names = Mapping[str, str] | Mapping[int, str] | Sequence[str] | None


class _Group(TypedDict):
    params: list[int]
    param_names: NotRequired[list[str]]


class StateDict(TypedDict):
    state: dict[int, dict[str, object]]
    param_groups: list[_Group]


def as_nested(saved: Mapping[str, object] | None) -> StateDict | None:
    """`saved`, if it has PyTorch's form."""
    return cast(StateDict, saved) if saved is not None and "param_groups" in saved else None


def parameter_names(state_dict: StateDict, names: Names) -> tuple[dict[int, str], dict[str, str]]:
    """A name for each of its numbers, and the map from those names to our paths."""
    groups = state_dict["param_groups"]
    numbers = [number for group in groups for number in group["params"]]
    if names is not None and not isinstance(names, Mapping):
        if isinstance(names, str) or len(names) != len(numbers):
            raise ValueError(
                f"names must list the optimizer's {len(numbers)} parameters, got {names!r}."
            )
        names = dict(zip(numbers, names, strict=True))
    if names and all(isinstance(key, int) for key in names):
        return {n: str(n) for n in numbers}, {str(n): path for n, path in names.items()}
    theirs = [name for group in groups for name in group.get("param_names", ())]
    if len(theirs) != len(numbers):
        raise ValueError(
            "This PyTorch state has no parameter names. Build the optimizer from "
            "model.named_parameters(), or pass names=[...]: our paths, in its order."
        )
    return dict(zip(numbers, theirs, strict=True)), cast(dict[str, str], dict(names or {}))


def flatten(state_dict: StateDict, numbered: dict[int, str]) -> dict[str, object]:
    return {
        f"{numbered[int(number)]}.{slot}": value
        for number, slots in state_dict["state"].items()
        for slot, value in slots.items()
        if value is not None
    }


def nest(
    flat: dict[str, np.ndarray], like: StateDict, numbered: dict[int, str]
) -> dict[str, object]:
    torch = sys.modules.get("torch")  # Whoever has a state_dict has imported it.
    numbers = {name: number for number, name in numbered.items()}
    require_fit([], [key for key in flat if key.rpartition(".")[0] not in numbers], [])
    state: dict[int, dict[str, object]] = {}
    for key, x in flat.items():
        name, _, slot = key.rpartition(".")
        state.setdefault(numbers[name], {})[slot] = torch.from_numpy(x) if torch else x
    return {"state": state, "param_groups": like["param_groups"]}
