"""The parts of a tensor that one rank holds."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from baton.cache.spec import held_heads
from baton.distributed.process_group import ProcessGroup, Ranks

Shard = Mapping[int, Sequence[range]]  # by axis: the runs that are held, one after another. Other axes are whole.


def shard_range(size: int, unit: int, process_group: ProcessGroup) -> range:
    """This rank's slice of an axis, in whole units. The ranks' slices differ by one unit at most."""
    units = -(-size // unit)
    return range(
        process_group.rank * units // process_group.size * unit,
        min(size, (process_group.rank + 1) * units // process_group.size * unit),
    )


def head_range(heads: int, width: int, process_group: ProcessGroup) -> range:
    own = held_heads(heads, process_group.rank, process_group.size)
    return range(own.start * width, own.stop * width)


def vocabulary_range(size: int, process_group: ProcessGroup) -> range:
    """This rank's token ids.

    Only the last ranks get fewer, so that gathered logits have all their padding at the end.
    """
    rows = -(-size // process_group.size)
    return range(size)[process_group.rank * rows : (process_group.rank + 1) * rows]


def held_experts(count: int, ranks: Ranks) -> range:
    return shard_range(count, 1, ProcessGroup(ranks.all.rank // expert_process_group(ranks).size, ranks.expert_groups))


def expert_process_group(ranks: Ranks) -> ProcessGroup:
    """The rank and size among the ranks that shard the same experts. This group is never used for collectives."""
    size = ranks.all.size // ranks.expert_groups
    return ProcessGroup(ranks.all.rank % size, size)


def covering(run: range, tile: int) -> range:
    """The tiles that a run touches."""
    return range(run.start // tile, -(-run.stop // tile))


def is_whole(shard: Shard | None, shape: tuple[int, ...]) -> bool:
    return all(
        [run.start for run in runs] == [0, *(run.stop for run in runs[:-1])] and runs[-1].stop == shape[axis]
        for axis, runs in (shard or {}).items()
    )


def take(tensor: Tensor, shard: Shard | None) -> Tensor:
    """A contiguous copy of the shard, made without reading anything outside it. A whole tensor is returned as it is."""
    if shard is None or is_whole(shard, tensor.shape):
        return tensor
    for axis, runs in sorted(shard.items(), key=lambda item: len(item[1])):
        pieces = [tensor.narrow(axis, run.start, len(run)) for run in runs]
        tensor = pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)
    return tensor.clone(memory_format=torch.contiguous_format)


def describe(ranks: Ranks) -> str:
    attention = " attention_dp=true" * ranks.attention_dp + " attention_cp=true" * ranks.attention_cp
    return f"tp={ranks.all.size} ep={ranks.expert_groups}{attention}"
