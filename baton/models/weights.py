"""Sources of weights: safetensors shards, or random numbers for benchmarks."""

import re
import zlib
from collections.abc import Callable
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


class Weights(Protocol):
    def read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, *, mean: float = 0, std: float = 0) -> Tensor:
        """One tensor, on the model's device. Plain floats convert to `dtype`; any other type must match.

        `mean` and `std` describe a stand-in: random weights draw from them, and checkpoints ignore them.
        An int8 stand-in is pairs of uniformly drawn FP4 codes, and an E8M0 one is `mean` rounded to a power of two.
        """

    def lacks(self, name: str) -> bool:
        """Whether `read` would find no such tensor."""

    def finish(self, unused: Callable[[str], bool]) -> None:
        """Refuse any tensor that was not read, unless `unused` accepts its name."""

    def digest(self) -> str:
        """A hash of everything read."""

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
        if name not in self._shard_of:
            raise CheckpointError(f"tensor {name} is missing from the checkpoint")
        tensor = self._shard(self._shard_of[name]).get_tensor(name)
        if tensor.shape != shape:
            raise CheckpointError(f"tensor {name} has shape {list(tensor.shape)}; config.json implies {list(shape)}")
        if tensor.dtype != dtype and not (tensor.dtype in _PLAIN_FLOATS and dtype in _PLAIN_FLOATS):
            raise CheckpointError(f"tensor {name} is {tensor.dtype}; expected {dtype}")
        self._digests[name] = xxhash.xxh3_128_digest(tensor.flatten().view(torch.uint8).numpy())
        self._progress(len(self._digests) / len(self._shard_of))
        return tensor.to(self._device, dtype, copy=True)  # a copy, or the shard would stay mapped

    def lacks(self, name: str) -> bool:
        return name not in self._shard_of

    def finish(self, unused: Callable[[str], bool]) -> None:
        self._open = None
        extra = sorted(name for name in self._shard_of if name not in self._digests and not unused(name))
        if extra:
            more = f" (and {len(extra) - 1} more)" if len(extra) > 1 else ""
            raise CheckpointError(f"tensor {extra[0]}{more} has no place in the model that config.json describes")

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(b"".join(name.encode() + part for name, part in sorted(self._digests.items())))

    def digests(self) -> dict[str, str]:
        hashes: dict[str, xxhash.xxh3_64] = {}
        for name, part in sorted(self._digests.items()):
            hashes.setdefault(_EXPERT_NUMBER.sub("*", name), xxhash.xxh3_64()).update(name.encode() + part)
        return {name: running.hexdigest() for name, running in hashes.items()}

    def _shard(self, path: Path) -> Any:
        if self._open is None or self._open[0] != path:
            try:
                self._open = path, safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"cannot read {path}: {error}") from error
        return self._open[1]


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

    def lacks(self, name: str) -> bool:
        return False

    def finish(self, unused: Callable[[str], bool]) -> None:
        pass

    def digest(self) -> str:
        return f"random, drawn on {self._device.type}"

    def digests(self) -> dict[str, str]:
        return {"random weights": f"drawn on {self._device.type}"}
