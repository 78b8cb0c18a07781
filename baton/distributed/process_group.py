"""The processes among which one copy of a model is spread, and what they compute together.

Every rank must make the same calls in the same order. The library only moves bytes: the order of its own sums changes
with the size of a message, and with an element's place in it. Here terms are always added in the order of their ranks.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from msgspec import msgpack
from torch import Tensor
from torch.nn.functional import pad

from baton.config.schema import WorkerConfig
from baton.kernels.rank_sum import rank_sum

Value = TypeVar("Value")
# torch 2.13 renames it.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
# An all-reduce may receive this many bytes more than it needs, to save a collective. NVLink moves them in about 5 µs.
SPARE_BYTES = 3 << 19
_ALIGNED_ELEMENTS = 16  # Triton compiles a kernel anew for a count that is no multiple of this


@dataclass(frozen=True)
class ProcessGroup:
    """Collectives among some ranks. A group of one rank has no torch groups, and every operation returns its input."""

    rank: int = 0
    size: int = 1
    devices: dist.ProcessGroup | None = None
    hosts: dist.ProcessGroup | None = None

    @property
    def communicates(self) -> bool:
        return self.devices is not None

    @property
    def fits_graphs(self) -> bool:
        return self.devices is None or dist.get_backend(self.devices) == "nccl"

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of x over the ranks. All ranks get the same bits."""
        if not self.communicates:
            return x
        size, count = self.size, x.numel()
        if x.nbytes * (size - 1) * (size - 2) <= SPARE_BYTES * size:
            return rank_sum(self.all_gather(x))
        missing = -count % (size * _ALIGNED_ELEMENTS)
        parts = (pad(x.flatten(), (0, missing)) if missing else x).reshape(size, -1)
        return self.all_gather(self.reduce_scatter(parts)).flatten()[:count].view(x.shape)

    def reduce_scatter(self, x: Tensor, last: Tensor | None = None) -> Tensor:
        """Of [size, *shape], this rank's entry summed over all ranks. `last` is one more term."""
        return rank_sum(self.all_to_all(x), last)

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's x, which have one shape, as [size, *shape]."""
        if self.devices is None:
            return x[None]
        out = x.new_empty(self.size, *x.shape)
        if x.numel():  # sent as bytes, because gloo supports few dtypes
            _all_gather(_bytes(out), _bytes(x.contiguous()), self.devices)
        return out

    def all_to_all(self, x: Tensor) -> Tensor:
        """Of [size, *shape], the entry that each rank has for this one."""
        if self.devices is None or not x.numel():
            return x
        out = x.new_empty(x.shape)
        dist.all_to_all_single(_bytes(out), _bytes(x.contiguous()), group=self.devices)
        return out

    def broadcast(self, x: Tensor) -> Tensor:
        """In place, for a contiguous x."""
        if self.devices is not None and x.numel():
            dist.broadcast(_bytes(x), 0, self.devices)
        return x

    def exchange(self, value: Value, kind: Any = Any) -> list[Value]:
        """Every rank's value. It travels as MessagePack, which unlike torch's pickles cannot carry code."""
        if self.hosts is None:
            return [value]
        encoded = msgpack.encode(value)
        framed = len(encoded).to_bytes(8, "little") + encoded
        longest = torch.tensor([len(framed)], device="cpu")
        dist.all_reduce(longest, dist.ReduceOp.MAX, self.hosts)
        padded = torch.frombuffer(bytearray(framed.ljust(int(longest))), dtype=torch.uint8)
        out = padded.new_empty(self.size, len(padded))
        _all_gather(out.view(-1), padded, self.hosts)
        rows = [row.numpy().tobytes() for row in out]
        return [msgpack.decode(row[8 : 8 + int.from_bytes(row[:8], "little")], type=kind) for row in rows]


SINGLE_PROCESS = ProcessGroup()


@dataclass(frozen=True)
class Ranks:
    all: ProcessGroup = SINGLE_PROCESS
    expert_groups: int = 1  # expert-parallel groups; the ranks of one group shard each of its experts
    attention_dp: bool = False  # each rank runs sequences of its own, and they share only the routed experts
    attention_cp: bool = False  # each rank runs a part of every step's tokens, and keeps a copy of the whole cache

    @classmethod
    def of(cls, group: ProcessGroup, settings: WorkerConfig) -> "Ranks":
        return cls(group, settings.ep, settings.attention_dp, settings.attention_cp)

    @property
    def has_own_tokens(self) -> bool:
        """Then a rank holds every weight but the routed experts whole."""
        return self.attention_dp or self.attention_cp

    @property
    def tensor(self) -> ProcessGroup:
        """The ranks that run the same tokens as this one. They split its heads, dense layers and vocabulary."""
        return SINGLE_PROCESS if self.has_own_tokens else self.all

    @property
    def context(self) -> ProcessGroup:
        """The ranks among which a step's tokens are split."""
        return self.all if self.attention_cp else SINGLE_PROCESS

    @property
    def replica(self) -> ProcessGroup:
        """The ranks that serve the same requests as this one. The first has the scheduler, and the others follow it."""
        return SINGLE_PROCESS if self.attention_dp else self.all


ONE_RANK = Ranks()


def _bytes(x: Tensor) -> Tensor:
    return x.view(-1).view(torch.uint8)
