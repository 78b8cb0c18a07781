"""Whether a rank's weights fit its device, worked out from the files' headers before any is read."""

import logging
import math
import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import psutil
import torch

from baton.distributed.process_group import ONE_RANK, ProcessGroup, Ranks
from baton.distributed.sharding_plan import MOST_RANKS, Rule, ShardingPlan
from baton.distributed.shards import describe
from baton.errors import ConfigError
from baton.models.loading.stored import PLAIN_FLOATS, Stored

logger = logging.getLogger(__name__)

_WHOLE = Rule(".*", ())
_SCALES = (".scales", ".weight_scale")  # float ones are held as float32, each with its zero point
_CODES = (".weight", ".weight_packed", ".qweight", "_blocks", "_proj")
_WEIGHTS_PER_ITEM = {"F8_E4M3": 1, "I8": 2, "U8": 2, "I32": 8}


class Footprint(NamedTuple):
    read: int  # bytes of the files
    held: int  # bytes on the device; a slight underestimate, since some small tensors are upcast


class WeightEstimate:
    def __init__(self, plan: ShardingPlan, stored: dict[str, Stored], dtype: torch.dtype, on_cpu: bool = False) -> None:
        self._plan, self.host_bytes = plan, 0
        self._kinds: Counter[tuple[Rule, tuple[int, ...], int, int]] = Counter()
        patterns = [(re.compile(rule.pattern), rule) for rule in (*plan.rules, _WHOLE)]
        for name, tensor in stored.items():
            if plan.why_unused(name) or not tensor.size:
                continue
            if plan.on_host(name):
                self.host_bytes += tensor.size
                continue
            rule = next(rule for pattern, rule in patterns if pattern.fullmatch(name))
            read = held = tensor.size // math.prod(tensor.shape)
            if tensor.dtype in PLAIN_FLOATS:
                held = 4 if name.endswith(_SCALES) else dtype.itemsize
            elif on_cpu and name.endswith(_CODES):  # a CPU multiplies by floats
                held = 4 * _WEIGHTS_PER_ITEM.get(tensor.kind, 1)
            self._kinds[rule, tensor.shape, read, held] += 1

    def of_rank(self, ranks: Ranks) -> Footprint:
        read = held = 0
        for (rule, shape, item_bytes, held_bytes), count in self._kinds.items():
            if rule.experts:
                count = count * len(rule.experts.held(ranks)[0]) // rule.experts.size
            lengths, padding = list(shape), 1.0
            for axis, (length, division) in enumerate(zip(shape, rule.axes, strict=False)):
                if division:
                    runs, size = division.held(ranks), division.size
                    lengths[axis] = sum(-(-run.stop * length // size) - run.start * length // size for run in runs)
                    padding = 1 + -len(runs[0]) % rule.padded / max(1, len(runs[0]))
            items = count * math.prod(lengths)
            read += items * item_bytes
            held += round(items * held_bytes * (padding if item_bytes == 1 else 1))
        return Footprint(read, held)

    def most_held(self, layout: Ranks) -> int:
        size = layout.all.size
        return max(self.of_rank(replace(layout, all=ProcessGroup(rank, size))).held for rank in range(size))

    def check(self, ranks: Ranks, room: int) -> None:
        """Refuse a layout in which some rank's weights take more than `room` bytes."""
        needed = self.most_held(ranks)
        figures = f"with {describe(ranks)}, weights take {_gb(needed)} on a rank, of the {_gb(room)} that it may use"
        logger.info("%s%s", figures, f", and tables {_gb(self.host_bytes)} on the host" if self.host_bytes else "")
        if needed > room:
            raise ConfigError(f"the model does not fit: {figures}. {self._advice(ranks, room)}")

    def summary(self, room: int) -> str:
        tables = f", and tables {_gb(self.host_bytes)} on the host" if self.host_bytes else ""
        weights = f"Weights take {_gb(self.most_held(ONE_RANK))}{tables}"
        return f"{weights}. A rank may use {_gb(room)}. {self._advice(ONE_RANK, room)}"

    def _advice(self, ranks: Ranks, room: int) -> str:
        for tp in range(1, MOST_RANKS + 1):
            for mode in (ranks, ONE_RANK):
                best = min(self._plan.layouts(tp, mode), key=self.most_held, default=None)
                if best and (needed := self.most_held(best)) <= room:
                    return (
                        f"The smallest layout that fits is {describe(best)}, "
                        f"which takes {_gb(needed)} and leaves {_gb(room - needed)} for the cache and activations"
                    )
        return f"No layout of up to {MOST_RANKS} ranks fits"


def room_for_weights(device: torch.device, memory_fraction: float) -> int:
    """On a CPU the fraction limits only the cache, so weights may take whatever there is."""
    if device.type == "cuda":
        return int(memory_fraction * torch.cuda.get_device_properties(device).total_memory)
    return psutil.virtual_memory().total + psutil.swap_memory().total


def _gb(size: int) -> str:
    return f"{size / 1e9:.4g} GB"
