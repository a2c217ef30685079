"""The forms in which PyTorch saves an optimizer, and a whole run."""

import collections
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import TypedDict, cast

import numpy as np

from optaxx._trees import paths
from optaxx.interop import _shards
from optaxx.interop._arrays import is_sparse_tensor, named_array, require_fit, tensor_shape
from optaxx.interop._theirs import Group, Names, Saved, Settings, Theirs, number, typed_as

_PARTS: tuple[str, ...] = ("optimizer", "scheduler", "scaler")


class _StateDict(TypedDict):
    state: dict[int | str, Settings]
    param_groups: list[Settings]


def read(saved: Saved, names: Names) -> Theirs:
    """Reads one `state_dict` or several, perhaps with a scheduler's and a scaler's."""
    run = _as_run(saved)
    optimizers = _optimizers(run)
    scheduler = _companion(run, "scheduler")
    scaler = _companion(run, "scaler")
    if not optimizers:
        return Theirs(cast(Settings, run["optimizer"]), (), scheduler, scaler)

    all_settings = [settings for x in optimizers for settings in x["param_groups"]]
    labels = _labels(all_settings, names)
    repeated = [label for label, count in collections.Counter(labels).items() if count > 1]
    if repeated:
        raise ValueError(
            f"names must pair each of their parameters with one of ours, but {repeated[0]!r} comes "
            "twice. Optimizers of different modules need names=[...]."
        )

    upcoming = iter(labels)
    groups = []
    arrays = {}
    for optimizer in optimizers:
        # Each optimizer numbers its own parameters. JSON makes the numbers strings.
        state = {str(key): slots for key, slots in optimizer["state"].items()}
        by_name = {}
        for settings in optimizer["param_groups"]:
            own = {str(key): next(upcoming) for key in _ids(settings)}
            groups.append(Group(list(own.values()), settings))
            for key in filter(state.get, own):
                # The fused optimizers of Apex and TransformerEngine keep the step in the group.
                by_name[own[key]] = {"step": settings.get("step"), **state.pop(key)}
        for name, slots in (by_name | state).items():
            arrays |= {f"{name}.{slot}": x for slot, x in slots.items() if x is not None}
    return Theirs(arrays, groups, scheduler, scaler)


def write(new: Theirs, like: Saved, names: Names, weights: Settings) -> Saved:
    """Undoes `read`."""
    run = _as_run(like)
    slots = _as_tensors(new, read(like, names), weights)
    optimizer = _as_optimizer(new, slots, run) if _optimizers(run) else new.arrays
    if run is not like:  # It was given alone.
        return optimizer
    parts = {"optimizer": optimizer, "scheduler": new.scheduler, "scaler": new.scaler}
    return {key: parts[key] for key in run}


def _as_tensors(new: Theirs, old: Theirs, weights: Settings) -> dict[str, dict[str, object]]:
    """Returns each parameter's slots, with the strides of its weight, as fused kernels assume."""
    slots = collections.defaultdict(dict)
    for key, value in new.arrays.items():
        name, _, slot = key.rpartition(".")
        array = np.asarray(value)
        model = old.arrays.get(key)
        if array.ndim == 1 and tensor_shape(model) == (len(array), 1):
            array = array[:, None]
        if slot != "step" and model is None:
            model = weights.get(name)
        slots[name][slot] = _tensor(array, model)
    return slots


def _as_optimizer(new: Theirs, slots: dict[str, dict[str, object]], run: Settings) -> Saved:
    """Deals the slots out to the optimizers of a run, and gives each the form that it had."""
    upcoming = iter(new.groups)
    optimizers: list[_StateDict] = []
    for old in _optimizers(run):
        optimizer: _StateDict = {"state": {}, "param_groups": []}
        for names, settings in itertools.islice(upcoming, len(old["param_groups"])):
            if "step" in settings:
                step = max((number(new.arrays, f"{name}.step", 0) for name in names), default=0)
                settings = {**settings, "step": typed_as(settings["step"], int(step))}
            optimizer["param_groups"].append(settings)
            for key, name in zip(_ids(settings), names, strict=True):
                if name in slots:
                    optimizer["state"][key] = slots.pop(name)
        optimizers.append(optimizer)
    require_fit([], [f"{name}.{slot}" for name in slots for slot in slots[name]], [])

    forms = run["optimizer"]
    if isinstance(forms, Sequence):
        return [_in_form(x, form) for x, form in zip(optimizers, forms, strict=True)]
    return _in_form(optimizers[0], cast(Settings, forms))


def _as_run(saved: Saved) -> Settings:
    if not isinstance(saved, Mapping):
        return {"optimizer": saved}
    if "optimizer" in saved and saved.keys() <= set(_PARTS):
        return saved
    for key, value in saved.items():
        first = value[0] if isinstance(value, list) and value else value
        if key == "optimizer" or (isinstance(first, Mapping) and "param_groups" in first):
            raise ValueError(
                f"This is a whole checkpoint. Pass its entry [{key!r}], or a dictionary that has "
                f"no other keys than {paths.preview(_PARTS)}."
            )
    return {"optimizer": saved}


def _companion(run: Settings, part: str) -> Settings | None:
    found = run.get(part)
    if not isinstance(found, Mapping | None):
        raise TypeError(f"{part} must be one state_dict, got {type(found).__name__}.")
    return found


def _optimizers(run: Settings) -> list[_StateDict]:
    """Returns each optimizer of a run as a plain `state_dict`. A flat export of ours has none."""
    given = run["optimizer"]
    out = []
    for x in given if isinstance(given, Sequence) else [given]:
        if not isinstance(x, Mapping):
            raise TypeError(
                f"An optimizer must be given as its state_dict, got {type(x).__name__}."
            )
        if _is_flattened(x):
            out.append(_nested(x))
        elif isinstance(x.get("state"), Mapping):
            out.append(_with_torch_names(x))
        elif "param_groups" in x:
            raise ValueError(
                "This state_dict has param_groups, but no mapping under 'state'. Pass all that "
                "optimizer.state_dict() gave."
            )
        elif x is not given and _is_of_fbgemm(x):
            out.append({"state": {len(out): x}, "param_groups": [{"params": [len(out)]}]})
        elif x is not given:
            raise ValueError("Each optimizer in a list must be a state_dict, with param_groups.")
    return out


def _in_form(x: _StateDict, form: Settings) -> Settings:
    """Undoes `_optimizers`, for one of them."""
    if _is_flattened(form):
        return _flattened(x)
    if _is_of_fbgemm(form):
        slots = next(iter(x["state"].values()), {})
        return {slot: tensor for slot, tensor in slots.items() if slot in form}

    old = cast(Mapping[int | str, Settings], form["state"])
    state = {}
    for name, slots in x["state"].items():
        key_of = {slot: key for key, slot in torch_names(old.get(name, {})).items()}
        state[name] = {key_of.get(slot, slot): tensor for slot, tensor in slots.items()}
        if key_of and "step" not in key_of:
            state[name].pop("step", None)  # A fused optimizer keeps it elsewhere.
    if "param_groups" in form:
        return {"state": state, "param_groups": x["param_groups"]}
    return {**form, "state": state}


def _with_torch_names(x: Settings) -> _StateDict:
    """Renames any slots of TorchRec's, whose optimizers may also leave out their groups."""
    state: dict[int | str, Settings] = {}
    for name, slots in cast(Mapping[int | str, Settings], x["state"]).items():
        state[name] = {slot: slots[key] for key, slot in torch_names(slots).items()}
    groups = cast(list[Settings], x.get("param_groups", [{"params": list(state)}]))
    return {"state": state, "param_groups": groups}


def _is_of_fbgemm(x: Settings) -> bool:
    """Whether this is the state of one table, as in the list from `get_optimizer_state`."""
    return "sum" in x or "exp_avg" in x


def _ids(group: Settings) -> list[int | str]:
    return cast(list[int | str], group["params"])


def _labels(groups: list[Settings], names: Names) -> Sequence[str]:
    """Returns a name for each parameter, in order."""
    ids = [i for group in groups for i in _ids(group)]
    if isinstance(names, Sequence):
        if isinstance(names, str) or len(names) != len(ids):
            raise ValueError(
                f"names must list the optimizer's {len(ids)} parameters, got {names!r}."
            )
        return names
    if all(isinstance(i, str) for i in ids):  # As in a distributed checkpoint.
        return [str(i) for i in ids]
    given = [x for g in groups for x in cast(list[str], g.get("param_names", ()))]
    if len(given) != len(ids):
        raise ValueError(
            "This PyTorch state has no parameter names. Build the optimizer from "
            "model.named_parameters(), or pass names=[...], in the order of its groups."
        )
    return given


def _is_flattened(x: object) -> bool:
    """Whether it is as `torch.distributed.checkpoint` gives a flattened optimizer."""
    return isinstance(x, Mapping) and any(str(key).startswith("param_groups.") for key in x)


def _nested(flat: Settings) -> _StateDict:
    parts = collections.defaultdict(lambda: collections.defaultdict(dict))
    for key, value in flat.items():
        part, _, rest = key.partition(".")
        name, _, slot = rest.rpartition(".")
        parts[part][name][slot] = value
    # Each parameter has a copy of its group's settings.
    groups: list[Settings] = []
    for settings, members in itertools.groupby(parts["param_groups"], parts["param_groups"].get):
        groups.append({**(settings or {}), "params": list(members)})
    return {"state": dict(parts["state"]), "param_groups": groups}


def _flattened(x: _StateDict) -> Settings:
    """Undoes `_nested`."""
    flat = {}
    for name, slots in x["state"].items():
        flat |= {f"state.{name}.{slot}": tensor for slot, tensor in slots.items()}
    for group in x["param_groups"]:
        for name in _ids(group):
            flat |= {f"param_groups.{name}.{key}": group[key] for key in group if key != "params"}
    return flat


def _tensor(x: np.ndarray, model: object) -> object:
    torch = sys.modules.get("torch")  # Whoever has a state_dict has imported it.
    if isinstance(model, int):  # SparseAdam's step.
        return int(x)
    if torch is None:
        return x
    tensor = torch.from_numpy(x)
    if not isinstance(model, torch.Tensor) or tensor_shape(model) != x.shape:
        return tensor
    if (split := _shards.split_like(tensor, model)) is not None:
        return split
    if is_sparse_tensor(model):
        return tensor
    return torch.empty_like(model, dtype=tensor.dtype, device="cpu").copy_(tensor)


# The names that TorchRec gives to the slots of a fused table.
#
# Each is `<table>.<slot>`. Whatever the rule, the first slot is called `momentum1`. Later ones have
# FBGEMM's names, except that older versions call the second `momentum2`.

_SECOND_MOMENTS = "exp_avg_sq", "momentum2"


def torch_names(slots: Settings) -> dict[str, str]:
    """Returns PyTorch's name for each key of a parameter's state. A plain key keeps its own."""
    last_words = {key: str(key).rpartition(".")[2] for key in slots}
    if "momentum1" not in last_words.values():
        return {key: key for key in slots}

    is_adam = any(word in _SECOND_MOMENTS for word in last_words.values())
    names = {}
    for key, word in last_words.items():
        if word in _SECOND_MOMENTS:
            names[key] = "exp_avg_sq"
        elif word != "momentum1":
            names[key] = word
        elif is_adam:
            names[key] = "exp_avg"
        elif (named_array(key, slots[key]) < 0).any():  # Then it cannot be a sum of squares.
            names[key] = "momentum_buffer"
        else:
            names[key] = "sum"
    return names
