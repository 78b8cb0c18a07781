"""Where a tensor's bytes lie in a safetensors file.

The library tells no offsets, and with its pread backend a slice costs a read of the whole tensor.
"""

import json
import mmap
import os
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from baton.distributed.shards import Shard, take

_TYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
KINDS = {dtype: kind for kind, dtype in _TYPES.items()}
PLAIN_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_SAMPLE_RUNS, _SAMPLE_RUN_BYTES = 4, 256


class Stored(NamedTuple):
    path: Path
    offset: int
    size: int  # in bytes
    shape: tuple[int, ...]
    kind: str  # the header's name for its type

    @property
    def dtype(self) -> torch.dtype | None:
        """None for a type that no model reads."""
        return _TYPES.get(self.kind)

    def map_bytes(self, advice: int) -> Tensor:
        """Read-only uint8, with the last axis in bytes, given an `mmap.MADV_` order of access."""
        with self.path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        memory.madvise(advice)
        # Torch warns that it has no read-only tensors.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            flat = torch.frombuffer(memory, dtype=torch.uint8, offset=self.offset, count=self.size)
        return flat.view(*self.shape[:-1], -1)

    def read_shard(self, shard: Shard) -> Tensor:
        """Reads through mmap, because reading a range of columns would otherwise take a system call for each row."""
        items = take(self.map_bytes(mmap.MADV_NORMAL).view(*self.shape, -1), shard)
        return items.flatten().view(_TYPES[self.kind]).view(items.shape[:-1])

    def equals(self, other: "Stored") -> bool:
        if (self.kind, self.shape) != (other.kind, other.shape):
            return False
        return torch.equal(self.map_bytes(mmap.MADV_SEQUENTIAL), other.map_bytes(mmap.MADV_SEQUENTIAL))

    def sample(self) -> bytes:
        """A few runs of bytes, from the first to the last."""
        length = min(self.size, _SAMPLE_RUN_BYTES)
        starts = (self.offset + (self.size - length) * run // (_SAMPLE_RUNS - 1) for run in range(_SAMPLE_RUNS))
        with self.path.open("rb", buffering=0) as file:
            return b"".join(os.pread(file.fileno(), length, start) for start in starts)


def read_header(path: Path) -> dict[str, Stored]:
    """Where each tensor lies, in a file that safetensors has already validated."""
    with path.open("rb") as file:
        entries, data = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    entries.pop("__metadata__", None)
    tensors = {}
    for name, entry in entries.items():
        start, stop = entry["data_offsets"]
        tensors[name] = Stored(path, data + start, stop - start, tuple(entry["shape"]), entry["dtype"])
    return tensors
