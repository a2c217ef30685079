"""PyTorch's `DTensor` and `ShardedTensor`, in which TorchRec keeps its state."""

import copy
import math
import sys
from collections.abc import Sequence


def whole(x: object) -> object:
    """Returns such a tensor in one piece, and anything else as it is."""
    if full_tensor := getattr(x, "full_tensor", None):
        return full_tensor()
    shards = getattr(x, "local_shards", lambda: None)()
    if shards is None:
        return x
    shape = getattr(x, "shape", ())
    if sum(shard.tensor.numel() for shard in shards) != math.prod(shape):
        raise ValueError("other processes have some of its shards. Use its gather method first.")
    out = shards[0].tensor.new_empty(shape, device="cpu")
    for shard in shards:
        out[_place(shard.metadata.shard_offsets, shard.tensor.shape)] = shard.tensor
    return out


def split_like(tensor: object, model: object) -> object | None:
    """Undoes `whole`. Returns `None` if the model is in one piece."""
    if placements := getattr(model, "placements", None):
        distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
        return distribute(tensor, getattr(model, "device_mesh", None), placements)
    if not hasattr(model, "local_shards"):
        return None
    out = copy.deepcopy(model)
    for shard in getattr(out, "local_shards", list)():
        place = _place(shard.metadata.shard_offsets, shard.tensor.shape)
        shard.tensor.copy_(sys.modules["torch"].as_tensor(tensor)[place])
    return out


def _place(offsets: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offsets, shape, strict=True))
