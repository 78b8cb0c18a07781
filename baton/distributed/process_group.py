"""The processes among which one copy of a model is spread, and what they compute together.

Every rank must make the same calls in the same order.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from msgspec import msgpack
from torch import Tensor

Value = TypeVar("Value")
# torch 2.13 renames these.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass(frozen=True)
class ProcessGroup:
    """Collectives among some ranks. A group of one rank has no torch groups, and every operation returns its input."""

    rank: int = 0
    size: int = 1
    devices: dist.ProcessGroup | None = None
    hosts: dist.ProcessGroup | None = None

    @property
    def fits_graphs(self) -> bool:
        return self.devices is None or dist.get_backend(self.devices) == "nccl"

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum a contiguous x over the ranks, in place. All ranks get the same bits."""
        if self.devices is not None and x.numel():
            dist.all_reduce(x, group=self.devices)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's x, which have one shape, as [size, *shape]."""
        if self.devices is None:
            return x[None]
        out = x.new_empty(self.size, *x.shape)
        if x.numel():  # sent as bytes, because gloo supports few dtypes
            _all_gather(_bytes(out), _bytes(x.contiguous()), self.devices)
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Of contiguous [size, *shape], this rank's entry summed over all ranks."""
        if self.devices is None or not x.numel():
            return x[self.rank]
        out = torch.empty_like(x[0])
        _reduce_scatter(out.view(-1), x.view(-1), group=self.devices)
        return out

    def broadcast(self, x: Tensor) -> Tensor:
        """In place, for a contiguous x."""
        if self.devices is not None and x.numel():
            dist.broadcast(_bytes(x), 0, self.devices)
        return x

    def host_max(self, number: int) -> int:
        """The maximum over ranks, exchanged on the CPU.

        It never syncs the device, and a CUDA graph replays the value that it captured.
        """
        if self.hosts is None:
            return number
        held = torch.tensor([number], device="cpu")
        dist.all_reduce(held, dist.ReduceOp.MAX, self.hosts)
        return int(held)

    def exchange(self, value: Value, kind: Any = Any) -> list[Value]:
        """Every rank's value. It travels as MessagePack, which unlike torch's pickles cannot carry code."""
        if self.hosts is None:
            return [value]
        encoded = msgpack.encode(value)
        framed = len(encoded).to_bytes(8, "little") + encoded
        padded = torch.frombuffer(bytearray(framed.ljust(self.host_max(len(framed)))), dtype=torch.uint8)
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

    @property
    def tensor(self) -> ProcessGroup:
        """The ranks that run the same tokens as this one. They split its heads, dense layers and vocabulary."""
        return SINGLE_PROCESS if self.attention_dp else self.all


ONE_RANK = Ranks()


def _bytes(x: Tensor) -> Tensor:
    return x.view(-1).view(torch.uint8)
