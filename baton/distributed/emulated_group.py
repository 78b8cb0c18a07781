"""Stands in for a rank's siblings, so that one device can time its part of a larger worker. Results are meaningless."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from baton.distributed.process_group import ProcessGroup


class Interconnect(NamedTuple):
    latency_s: float  # of one collective
    bytes_per_s: float  # into one rank


@dataclass
class Traffic:
    """Counted as calls are made, so a replayed graph adds nothing."""

    collectives: int = 0
    received_bytes: int = 0


@dataclass(frozen=True)
class EmulatedGroup(ProcessGroup):
    """Each collective takes the time that `interconnect` gives it, or none."""

    interconnect: Interconnect | None = None
    traffic: Traffic = field(default_factory=Traffic)
    _turns: Iterator[int] = field(default_factory=itertools.count)
    _buffers: dict[object, list[Tensor]] = field(default_factory=dict)

    @property
    def communicates(self) -> bool:
        return True

    def all_gather(self, x: Tensor) -> Tensor:
        """Copies of x would all visit the same few experts, and flatter the step.

        So the others' floats are noise. Their routed tokens, which are integers, are this rank's from earlier layers.
        """
        out = self._buffer(x)
        out[self.rank if x.is_floating_point() else next(self._turns) % self.size] = x
        self._receive(x, (self.size - 1) * x.nbytes)
        return out

    def all_to_all(self, x: Tensor) -> Tensor:
        self._receive(x, (self.size - 1) * x[0].nbytes)
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        self._receive(x, x.nbytes)
        return x

    def _buffer(self, x: Tensor) -> Tensor:
        """Outgrown buffers are kept, as graphs may read them. Warm-up makes the largest before any is captured."""
        kind, count = (x.dtype, None if x.is_floating_point() else x.shape[1:]), self.size * x.numel()
        buffers = self._buffers.setdefault(kind, [])
        if not buffers or len(buffers[-1]) < count:
            new = x.new_zeros(count * 5 // 4)
            buffers.append(new.normal_(std=self.size**-0.5) if x.is_floating_point() else new)
        return buffers[-1][:count].view(self.size, *x.shape)

    def _receive(self, x: Tensor, size: int) -> None:
        if not size:
            return
        self.traffic.collectives += 1
        self.traffic.received_bytes += size
        if self.interconnect:
            seconds = self.interconnect.latency_s + size / self.interconnect.bytes_per_s
            if x.is_cuda:  # a kernel that spins for so many cycles, which a graph can hold
                torch.cuda._sleep(round(seconds * 1e3 * torch.cuda.get_device_properties(x.device).clock_rate))
            else:
                time.sleep(seconds)
