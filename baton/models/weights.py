"""Sources of weights: safetensors shards, or random numbers for benchmarks."""

import json
import mmap
import re
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.errors import CheckpointError
from baton.hub import read_json

Progress = Callable[[float], None]
_PLAIN_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")
_BYTE_TYPES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}
_SAMPLED_ROWS = 1024


@dataclass(frozen=True)
class Unread:
    """A matrix of one-byte values that is still where it is stored."""

    shape: tuple[int, int]
    identity: str  # the same in all of a node's processes that locate the same bytes
    map_bytes: Callable[[int], Tensor]  # read-only uint8 on the host, given an `mmap.MADV_` order of access


class Weights(Protocol):
    def read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, *, mean: float = 0, std: float = 0) -> Tensor:
        """One tensor, on the model's device. Plain floats convert to `dtype`; any other type must match.

        `mean` and `std` describe a stand-in: random weights draw from them, and checkpoints ignore them.
        An int8 stand-in is pairs of uniformly drawn FP4 codes, and an E8M0 one is `mean` rounded to a power of two.
        """

    def locate(
        self, name: str, shape: tuple[int, int], dtype: torch.dtype, *, mean: float = 0, std: float = 0
    ) -> Unread:
        """Like `read`, for an FP8 table that may not fit in memory. Its digest covers a sample of its rows."""

    def lacks(self, name: str) -> bool:
        """Whether `read` would find no such tensor."""

    def names(self) -> list[str]:
        """Of the stored tensors. Random weights store none."""

    def finish(self, unused: Callable[[str], bool]) -> None:
        """Refuse any tensor that was not read, unless `unused` accepts its name."""

    def digests(self) -> dict[str, str]:
        """A hash of each tensor read, by name. A layer's experts share one name, with `*` for their number."""


class Checkpoint:
    """Reads tensors on demand, keeping one shard open, so that host memory never holds the model."""

    def __init__(self, folder: Path, device: torch.device, progress: Progress) -> None:
        self._device = device
        self._progress = progress
        self._open: tuple[Path, Any] | None = None
        self._shard_of = {name: path for path in _shard_paths(folder) for name in self._shard(path).keys()}  # noqa: SIM118
        self._digests: dict[str, bytes] = {}

    def read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, *, mean: float = 0, std: float = 0) -> Tensor:
        tensor = self._shard(self._find(name, shape)).get_tensor(name).view(shape)
        if tensor.dtype != dtype and not (tensor.dtype in _PLAIN_FLOATS and dtype in _PLAIN_FLOATS):
            raise CheckpointError(f"tensor {name} is {tensor.dtype}; expected {dtype}")
        self._record(name, tensor)
        return tensor.to(self._device, dtype)

    def locate(
        self, name: str, shape: tuple[int, int], dtype: torch.dtype, *, mean: float = 0, std: float = 0
    ) -> Unread:
        path = self._find(name, shape)
        with path.open("rb") as file:  # safetensors has checked the header, but tells no offsets
            entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
            map_bytes = partial(_map_bytes, path, file.tell() + entry["data_offsets"][0], shape)
        if _BYTE_TYPES.get(entry["dtype"]) != dtype:
            raise CheckpointError(f"tensor {name} is {entry['dtype']}; expected {dtype}")
        self._record(name, map_bytes(mmap.MADV_RANDOM)[:: -(-shape[0] // _SAMPLED_ROWS)].contiguous())
        status = path.stat()
        identity = f"{status.st_dev} {status.st_ino} {status.st_mtime_ns} {name}".encode() + self._digests[name]
        return Unread(shape, xxhash.xxh3_128_hexdigest(identity), map_bytes)

    def lacks(self, name: str) -> bool:
        return name not in self._shard_of

    def names(self) -> list[str]:
        return list(self._shard_of)

    def finish(self, unused: Callable[[str], bool]) -> None:
        self._open = None
        extra = sorted(name for name in self._shard_of if name not in self._digests and not unused(name))
        if extra:
            more = f" (and {len(extra) - 1} more)" if len(extra) > 1 else ""
            raise CheckpointError(f"tensor {extra[0]}{more} has no place in the model that config.json describes")

    def digests(self) -> dict[str, str]:
        hashes: dict[str, xxhash.xxh3_64] = {}
        for name, part in sorted(self._digests.items()):
            hashes.setdefault(_EXPERT_NUMBER.sub("*", name), xxhash.xxh3_64()).update(name.encode() + part)
        return {name: running.hexdigest() for name, running in hashes.items()}

    def _find(self, name: str, shape: tuple[int, ...]) -> Path:
        if self.lacks(name):
            raise CheckpointError(f"tensor {name} is missing from the checkpoint")
        path = self._shard_of[name]
        stored = self._shard(path).get_slice(name).get_shape()
        if (stored or [1]) != (list(shape) or [1]):  # a scalar is saved either way
            raise CheckpointError(f"tensor {name} has shape {stored}; config.json implies {list(shape)}")
        return path

    def _record(self, name: str, tensor: Tensor) -> None:
        self._digests[name] = xxhash.xxh3_128_digest(tensor.flatten().view(torch.uint8).numpy().data)
        self._progress(len(self._digests) / len(self._shard_of))

    def _shard(self, path: Path) -> Any:
        if self._open is None or self._open[0] != path:
            try:
                # The default backend maps the file writably, which Linux refuses if it is larger than memory.
                self._open = path, safe_open(path, framework="pt", backend="pread")
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"cannot read {path}: {error}") from error
        return self._open[1]


def _map_bytes(path: Path, offset: int, shape: tuple[int, int], advice: int) -> Tensor:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    memory.madvise(advice)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that torch has no read-only tensors
        return torch.frombuffer(memory, dtype=torch.uint8, offset=offset, count=shape[0] * shape[1]).view(shape)


def _shard_paths(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        weight_map = read_json(index).get("weight_map")
        if not isinstance(weight_map, dict):
            raise CheckpointError(f"{index} has no weight_map")
        return [folder / name for name in sorted(set(weight_map.values()))]
    if not (folder / "model.safetensors").exists():
        raise CheckpointError(f"{folder} has neither model.safetensors nor model.safetensors.index.json")
    return [folder / "model.safetensors"]


class RandomWeights:
    """Seeded by each tensor's name, so that every process on one kind of device makes the same model."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generator = torch.Generator(device)

    def read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, *, mean: float = 0, std: float = 0) -> Tensor:
        generator = self._generator.manual_seed(zlib.crc32(name.encode()))
        if dtype == torch.int8:
            return torch.randint(-128, 128, shape, dtype=dtype, device=self._device, generator=generator)
        if dtype == torch.float8_e8m0fnu:
            exponent = int(torch.tensor(mean).log2().round()) + 127
            return torch.full(shape, exponent, dtype=torch.uint8, device=self._device).view(dtype)
        return torch.empty(shape, device=self._device).normal_(mean, std, generator=generator).to(dtype)

    def locate(
        self, name: str, shape: tuple[int, int], dtype: torch.dtype, *, mean: float = 0, std: float = 0
    ) -> Unread:
        identity = xxhash.xxh3_128_hexdigest(f"{name} {shape} {self._device.type} {torch.__version__}".encode())
        return Unread(
            shape, identity, lambda _: self.read(name, shape, dtype, mean=mean, std=std).view(torch.uint8).cpu()
        )

    def lacks(self, name: str) -> bool:
        return False

    def names(self) -> list[str]:
        return []

    def finish(self, unused: Callable[[str], bool]) -> None:
        pass

    def digests(self) -> dict[str, str]:
        return {"random weights": f"drawn on {self._device.type}"}
