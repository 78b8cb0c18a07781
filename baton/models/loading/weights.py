"""Sources of weights: safetensors files, or random numbers for benchmarks."""

import logging
import mmap
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton import hub
from baton.distributed.process_group import ONE_RANK, Ranks
from baton.distributed.shards import Shard, describe, is_whole, take
from baton.errors import CheckpointError
from baton.models.loading.digests import EXPERT_NUMBER, TensorDigest, merge_digests
from baton.models.loading.stored import PLAIN_FLOATS, Stored, read_header

logger = logging.getLogger(__name__)

Progress = Callable[[float], None]
_SAMPLED_ROWS = 1024


@dataclass(frozen=True)
class StoredTable:
    """A matrix of one-byte values that is still where it is stored."""

    shape: tuple[int, int]
    identity: str  # the same in all of a node's processes that locate the same bytes
    map_bytes: Callable[[int], Tensor]  # read-only uint8 on the host, given an `mmap.MADV_` order of access


class Weights(Protocol):
    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        *,
        mean: float = 0,
        std: float = 0,
        shard: Shard | None = None,
    ) -> Tensor:
        """One tensor of `shape`, or a shard of it, on the model's device.

        Plain floats and E8M0 convert to a `dtype` of plain floats; any other type must match.
        `mean` and `std` are for random weights, which are drawn from them, and checkpoints ignore them.
        Random integers are `mean`, or any bits without one. A random E8M0 tensor is `mean` rounded to a power of two.
        """

    def locate(
        self, name: str, shape: tuple[int, int], dtype: torch.dtype, *, mean: float = 0, std: float = 0
    ) -> StoredTable:
        """Like `read`, for an FP8 table that may not fit in memory. Its digest covers a sample of its rows."""

    def lacks(self, name: str) -> bool:
        """Whether `read` would find no such tensor."""

    def is_plain(self, name: str) -> bool:
        """Whether `name` is stored as unquantised floats."""

    def names(self) -> list[str]:
        """The names of the stored tensors. Random weights store none."""

    def differs(self, name: str, original: str) -> bool:
        """Whether `name` is stored, and is not an exact copy of `original`."""

    def finish(self, why_unused: Callable[[str], str | None]) -> None:
        """Log why each tensor that no rank has read was left, and refuse one without a reason. Every rank calls it."""

    def digests(self) -> dict[str, str]:
        """Hashes of the tensors read. After `finish`, all ranks have the same."""


class Checkpoint:
    """Reads tensors on demand, keeping one file open, so that host memory never holds the model."""

    def __init__(self, folder: Path, device: torch.device, progress: Progress, ranks: Ranks = ONE_RANK) -> None:
        self._device, self._progress, self._ranks = device, progress, ranks
        self._open: tuple[Path, Any] | None = None
        self.stored: dict[str, Stored] = {}
        paths, weight_map = _find_files(folder)
        for path in paths:
            self._file(path)
            for name, stored in read_header(path).items():
                self._add(name, stored, weight_map)
        self._origins: dict[str, str] = {}  # for each tensor that may be a copy: the tensor that has its values
        self._digests: dict[str, TensorDigest] = {}
        self._by_rank = [self._digests]
        self._passed = 0

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        *,
        mean: float = 0,
        std: float = 0,
        shard: Shard | None = None,
    ) -> Tensor:
        stored, whole = self._find(name, shape), is_whole(shard, shape)
        if stored.dtype != dtype and not (
            stored.dtype in (*PLAIN_FLOATS, torch.float8_e8m0fnu) and dtype in PLAIN_FLOATS
        ):
            raise CheckpointError(f"tensor {name} is {stored.dtype or stored.kind}; expected {dtype}")
        tensor = self._file(stored.path).get_tensor(name).view(shape) if whole else stored.read_shard(shard or {})
        self._record(name, tensor, whole)
        return tensor.to(self._device, dtype)

    def locate(
        self, name: str, shape: tuple[int, int], dtype: torch.dtype, *, mean: float = 0, std: float = 0
    ) -> StoredTable:
        stored = self._find(name, shape)
        if stored.dtype != dtype:
            raise CheckpointError(f"tensor {name} is {stored.kind}; expected {dtype}")
        self._record(name, stored.map_bytes(mmap.MADV_RANDOM)[:: -(-shape[0] // _SAMPLED_ROWS)].contiguous(), True)
        status = stored.path.stat()
        identity = f"{status.st_dev} {status.st_ino} {status.st_mtime_ns} {name}".encode() + self._digests[name].digest
        return StoredTable(shape, xxhash.xxh3_128_hexdigest(identity), stored.map_bytes)

    def lacks(self, name: str) -> bool:
        return name not in self.stored

    def is_plain(self, name: str) -> bool:
        return name in self.stored and self.stored[name].dtype in PLAIN_FLOATS

    def names(self) -> list[str]:
        return list(self.stored)

    def differs(self, name: str, original: str) -> bool:
        if name not in self._origins:  # the comparison may read gigabytes
            is_copy = self.lacks(name) or (not self.lacks(original) and self.stored[name].equals(self.stored[original]))
            self._origins[name] = original if is_copy else name
        return self._origins[name] == name

    def finish(self, why_unused: Callable[[str], str | None]) -> None:
        self._open = None
        self._by_rank = self._ranks.all.exchange(self._digests, dict[str, TensorDigest])
        if len(self._by_rank) < self._ranks.all.size:  # the others are emulated, and have read nothing
            return
        by_reason: defaultdict[str | None, list[str]] = defaultdict(list)
        for name in sorted(set(self.stored).difference(*self._by_rank)):
            by_reason[why_unused(name)].append(name)
        if surplus := by_reason.get(None):
            raise CheckpointError(f"tensor {_first_of(surplus)} has no place in the model that config.json describes")
        if self._ranks.all.rank == 0:
            for reason, names in by_reason.items():
                logger.info("tensor %s is not loaded: %s", _first_of(names), reason)

    def digests(self) -> dict[str, str]:
        # Workers compare only the keys that both have, and one with a tied head has no digest of `lm_head`.
        origins = {f"{name} (its origin)": origin for name, origin in self._origins.items()}
        return merge_digests(self._by_rank, describe(self._ranks)) | origins

    def _add(self, name: str, stored: Stored, weight_map: dict[str, Path]) -> None:
        """Of two tensors with one name, keep the one that the index points to."""
        if earlier := self.stored.get(name):
            if weight_map.get(name) not in (earlier.path, stored.path):
                raise CheckpointError(f"tensor {name} is in both {earlier.path} and {stored.path}")
            stored, stale = (stored, earlier) if weight_map[name] == stored.path else (earlier, stored)
            logger.warning("tensor %s in %s is not loaded: the index takes it from %s", name, stale.path, stored.path)
        self.stored[name] = stored

    def _find(self, name: str, shape: tuple[int, ...]) -> Stored:
        if self.lacks(name):
            raise CheckpointError(f"tensor {name} is missing from the checkpoint")
        stored = self.stored[name]
        # Scales are saved with or without trailing ones, and ModelOpt puts a 1 after each axis of tiles.
        spread = tuple(length for axis in shape for length in (axis, 1))
        if _without_trailing_ones(stored.shape) != _without_trailing_ones(shape) and stored.shape != spread:
            raise CheckpointError(f"tensor {name} has shape {list(stored.shape)}; config.json implies {list(shape)}")
        return stored._replace(shape=shape)

    def _record(self, name: str, tensor: Tensor, whole: bool) -> None:
        if name not in self._digests:  # for progress, an expert also counts for those that the other groups read
            self._passed += self._ranks.expert_groups if EXPERT_NUMBER.search(name) else 1
        digest = xxhash.xxh3_128_digest(tensor.flatten().view(torch.uint8).numpy().data)
        self._digests[name] = TensorDigest(digest, whole, xxhash.xxh3_64_digest(self.stored[name].sample()))
        self._progress(min(1, self._passed / len(self.stored)))

    def _file(self, path: Path) -> Any:
        if self._open is None or self._open[0] != path:
            try:
                # The default backend maps the file writably, which Linux refuses if it is larger than memory.
                self._open = path, safe_open(path, framework="pt", backend="pread")
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"cannot read {path}: {error}") from error
        return self._open[1]


def _find_files(folder: Path) -> tuple[list[Path], dict[str, Path]]:
    """The checkpoint's files and, if it has an index, the file of each tensor."""
    if listed := hub.weight_map(folder):
        files = {file: folder / file for file in set(listed.values())}
        paths, weight_map = sorted(files.values()), {name: files[file] for name, file in listed.items()}
    elif (folder / "model.safetensors").exists():
        paths, weight_map = [folder / "model.safetensors"], {}
    else:
        raise CheckpointError(f"{folder} has neither model.safetensors nor model.safetensors.index.json")
    if others := sorted(path.name for path in folder.glob("*.safetensors") if path not in paths):
        source = "model.safetensors.index.json" if weight_map else paths[0].name
        logger.warning("%s in %s is not loaded: the weights are those of %s", _first_of(others), folder, source)
    return paths, weight_map


def _without_trailing_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _without_trailing_ones(shape[:-1]) if shape[-1:] == (1,) else shape


def _first_of(names: list[str]) -> str:
    return f"{names[0]} (and {len(names) - 1} more)" if len(names) > 1 else names[0]


class RandomWeights:
    """Seeded by each tensor's name, so that every process on one kind of device makes the same model, in any layout."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generator = torch.Generator(device)

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        *,
        mean: float = 0,
        std: float = 0,
        shard: Shard | None = None,
    ) -> Tensor:
        return take(self._draw(name, shape, dtype, mean, std), shard)

    def _draw(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, mean: float, std: float) -> Tensor:
        generator = self._generator.manual_seed(zlib.crc32(name.encode()))
        if not dtype.is_floating_point:
            low, end = (int(mean), int(mean) + 1) if mean else (torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)
            return torch.randint(low, end, shape, dtype=dtype, device=self._device, generator=generator)
        if dtype == torch.float8_e8m0fnu:
            exponent = int(torch.tensor(mean).log2().round()) + 127
            return torch.full(shape, exponent, dtype=torch.uint8, device=self._device).view(dtype)
        return torch.empty(shape, device=self._device).normal_(mean, std, generator=generator).to(dtype)

    def locate(
        self, name: str, shape: tuple[int, int], dtype: torch.dtype, *, mean: float = 0, std: float = 0
    ) -> StoredTable:
        identity = xxhash.xxh3_128_hexdigest(f"{name} {shape} {self._device.type} {torch.__version__}".encode())
        return StoredTable(
            shape, identity, lambda _: self.read(name, shape, dtype, mean=mean, std=std).view(torch.uint8).cpu()
        )

    def lacks(self, name: str) -> bool:
        return False

    def is_plain(self, name: str) -> bool:
        return False

    def names(self) -> list[str]:
        return []

    def differs(self, name: str, original: str) -> bool:
        return False

    def finish(self, why_unused: Callable[[str], str | None]) -> None:
        pass

    def digests(self) -> dict[str, str]:
        return {"random weights": f"drawn on {self._device.type}"}
