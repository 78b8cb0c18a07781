"""What the linear layer and the mixture of experts ask of a weight format."""

import copy
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from baton.distributed.shards import Shard, covering
from baton.errors import CheckpointError
from baton.kernels.gemm.activations import Input, Rows, swiglu
from baton.kernels.gemm.gated_silu import gated_silu
from baton.kernels.moe.swiglu import ExpertBiases, Swiglu
from baton.models.loading.weights import Weights
from baton.models.quantization.stacked import ExpertView

# A matrix as it was read: its values, then whatever scales them. Each tensor has one row for each row of the matrix,
# so that rows are joined and reordered alike in every format.
Matrix = tuple[Tensor, ...]
ReadExpert = Callable[[int], Matrix]  # given its index among those that the rank holds


class Region(NamedTuple):
    """The part of a stored matrix that a rank holds."""

    name: str  # the prefix of its tensors
    outputs: int
    inputs: int
    rows: Sequence[range]  # runs, one after another
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs

    def require_whole_blocks(self, block: int) -> None:
        if self.inputs % block:
            raise CheckpointError(f"tensor {self.name}.weight has {self.inputs} columns, not a multiple of {block}")

    def shard(self, column_tile: int = 1) -> Shard:
        """The region's shard of a tensor that has one entry for each `column_tile` weights of a row."""
        return {0: self.rows, 1: [covering(self.columns, column_tile)]}


class Mlp(NamedTuple):
    """The form of a SwiGLU: a dense one, or one expert."""

    hidden: int
    inner: int
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    limit: float | None = None  # caps the gate, and clamps the other factor
    # The rest is for routed experts only.
    slope: float = 1.0
    up_offset: float = 0.0
    bias: bool = False
    interleaved: bool = False  # experts that share a tensor lie transposed in it, and gate and up channels alternate

    @property
    def activation(self) -> Swiglu:
        return Swiglu(math.inf if self.limit is None else self.limit, self.slope, self.up_offset)

    def regions(self, prefix: str, own: range) -> tuple[Region, Region, Region]:
        """The gate, up and down matrices, for the run `own` of the inner width."""
        gate, up, down = (f"{prefix}.{name}" for name in self.names)
        whole = range(self.hidden)
        return (
            Region(gate, self.inner, self.hidden, [own], whole),
            Region(up, self.inner, self.hidden, [own], whole),
            Region(down, self.hidden, self.inner, [whole], own),
        )

    def stacked_regions(self, prefix: str, own: range) -> tuple[Region, Region]:
        """The same in one expert's part of tensors that all share, where gate and up are one matrix."""
        whole, up = range(self.hidden), range(self.inner + own.start, self.inner + own.stop)
        both = [range(2 * own.start, 2 * own.stop)] if self.interleaved else [own, up]
        return (
            Region(f"{prefix}.gate_up_proj", 2 * self.inner, self.hidden, both, whole),
            Region(f"{prefix}.down_proj", self.hidden, self.inner, [whole], own),
        )


class Product(ABC):
    """A matrix in the layout of its kernel."""

    takes_rounded_rows = False  # it quantises its input; a caller may do that itself and use `of_rows`

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """[T, groups * inputs] -> [T, outputs]. Output slice g is made from input slice g."""

    def of_rows(self, x: Rows) -> Tensor:
        """The same product of `Rows`, which must be quantised if and only if `takes_rounded_rows`."""
        return self(x.values)

    def of_input(self, x: Input) -> Tensor:
        return self.of_rows(x.rounded) if x.rounded and self.takes_rounded_rows else self(x.values)

    def of_swiglu(self, both: Tensor, limit: float) -> Tensor:
        """The product of the SwiGLU of [gate, up]. The kernel that forms it also quantises it, if that is needed."""
        if limit == math.inf and not self.takes_rounded_rows:
            return self(gated_silu(both))
        return self.of_rows(swiglu(both, limit, rounded=self.takes_rounded_rows))

    def with_bias(self, bias: Tensor) -> "Product":
        return _Biased(self, bias)

    def with_gated_silu(self) -> "Product | None":
        """For gate rows followed by up rows: the product that gives silu(gate) * up, if one kernel can."""
        return None


@dataclass(frozen=True)
class _Biased(Product):
    product: Product
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return self.product(x).add_(self.bias)


class RoutedExperts(ABC):
    """A stack of SwiGLUs in the layout of its kernel."""

    takes_rounded_rows = False

    @abstractmethod
    def __call__(self, x: Rows, chosen: Tensor, weights: Tensor, among: int | None) -> Tensor:
        """Every pair's weighted output [T, top_k, hidden]. `baton.kernels.moe.fp4` defines pairs and `among`."""


class QuantMethod(ABC):
    scale_names: tuple[str, ...] = ()  # of the tensors that may lie beside a matrix's values
    reads_stacked = False  # its experts may share their tensors, as in `ExpertView`

    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        """`dtype` is the model's. In float32, no activation is rounded."""
        self._weights, self._dtype = weights, dtype

    def stores(self, name: str) -> bool:
        """False for a matrix that the checkpoint leaves unquantised."""
        has_scales = not all(self._weights.lacks(f"{name}.{scale}") for scale in self.scale_names)
        return has_scales or not self._weights.is_plain(f"{name}.weight")

    @abstractmethod
    def unit(self, width: int) -> int:
        """Ranks may cut a matrix of `width` inputs at multiples of this."""

    @abstractmethod
    def read(self, region: Region) -> Matrix: ...

    @abstractmethod
    def dequantize(self, matrix: Matrix) -> Tensor:
        """The matrix in the model's dtype, for a layer that multiplies it by other means."""

    @abstractmethod
    def product(self, name: str, matrix: Matrix, groups: int) -> Product:
        """Lay the matrix out for its kernel. `name` is for messages."""

    @abstractmethod
    def experts(self, prefix: str, mlp: Mlp, held: range, count: int, own: range) -> RoutedExperts:
        """The experts `held` of the `count` under `prefix`, each cut to the run `own` of its inner width."""

    def _read_stacks(
        self, prefix: str, mlp: Mlp, held: range, count: int, own: range, spare: int = 0
    ) -> tuple[Matrix, Matrix]:
        """The matrices of `_expert_readers`, each with a leading axis of experts."""
        read_up, read_down = self._expert_readers(prefix, mlp, held, count, own)
        return stack(read_up, len(held), spare), stack(read_down, len(held), spare)

    def _expert_readers(
        self, prefix: str, mlp: Mlp, held: range, count: int, own: range
    ) -> tuple[ReadExpert, ReadExpert]:
        """For an expert's gate and up matrices joined, and for its down matrix."""
        if stores_stacked(self._weights, prefix):
            return self._stacked_readers(prefix, mlp, held, count, own)
        regions = [mlp.regions(f"{prefix}.{expert}", own) for expert in held]
        return (
            lambda index: join([self.read(each) for each in regions[index][:2]]),
            lambda index: self.read(regions[index][2]),
        )

    def _stacked_readers(
        self, prefix: str, mlp: Mlp, held: range, count: int, own: range
    ) -> tuple[ReadExpert, ReadExpert]:
        view, method = ExpertView(self._weights, held, count, transposed=mlp.interleaved), copy.copy(self)
        method._weights = cast(Weights, view)

        def read(region: Region, index: int) -> Matrix:
            view.index = index
            return method.read(region)

        def read_up(index: int) -> Matrix:
            both = read(up, index)
            return tuple(gate_first(each[None])[0] for each in both) if mlp.interleaved else both

        up, down = mlp.stacked_regions(prefix, own)
        return read_up, lambda index: read(down, index)

    def _read_expert_biases(self, prefix: str, mlp: Mlp, held: range, count: int, own: range) -> ExpertBiases | None:
        """Of the ranks that share an expert, the one with its first channels adds the down bias."""
        if not mlp.bias:
            return None

        read = functools.partial(self._weights.read, dtype=torch.float32, std=0.1)
        if self._weights.lacks(f"{prefix}.down_proj_bias"):  # each expert has its own tensors
            by_expert = [mlp.regions(f"{prefix}.{expert}", own) for expert in held]
            gate, up, down = (
                torch.stack([read(f"{each.name}.bias", (each.outputs,), shard={0: each.rows}) for each in regions])
                for regions in zip(*by_expert, strict=True)
            )
            return ExpertBiases(torch.cat([gate, up], 1), down * (own.start == 0))
        gate_up, down = (
            read(f"{each.name}_bias", (count, each.outputs), shard={0: [held], 1: each.rows})
            for each in mlp.stacked_regions(prefix, own)
        )
        return ExpertBiases(gate_first(gate_up), down * (own.start == 0))

    def _read_columns(self, region: Region, name: str, dtype: torch.dtype, width: int, mean: float = 0) -> Tensor:
        """The region's part of a tensor with one entry for each `width` weights of a row. FP8 comes as bytes."""
        shape = region.outputs, -(-region.inputs // width)
        return _plain_type(
            self._weights.read(f"{region.name}.{name}", shape, dtype, mean=mean, shard=region.shard(width))
        )

    def _read_tiles(self, region: Region, name: str, dtype: torch.dtype, tile: tuple[int, int], mean: float) -> Tensor:
        """Reads a tensor with one entry for each tile.

        Returns, for each of the region's rows, the entries that cover its columns.
        """
        height, width = tile
        bands = covering(range(min(run.start for run in region.rows), max(run.stop for run in region.rows)), height)
        shape, shard = (-(-region.outputs // height), -(-region.inputs // width)), {**region.shard(width), 0: [bands]}
        tiles = _plain_type(self._weights.read(f"{region.name}.{name}", shape, dtype, mean=mean, shard=shard))
        rows, first = tiles.repeat_interleave(min(height, region.outputs), 0), bands.start * height
        return torch.cat([rows[run.start - first : run.stop - first] for run in region.rows])


def stores_stacked(weights: Weights, prefix: str) -> bool:
    """Whether one tensor holds a matrix of every expert. Random weights lack no tensor, and count as not stacked."""
    return not weights.lacks(f"{prefix}.down_proj") and weights.lacks(f"{prefix}.0.down_proj.weight")


def join(matrices: Sequence[Matrix]) -> Matrix:
    return matrices[0] if len(matrices) == 1 else tuple(map(torch.cat, zip(*matrices, strict=True)))


def gate_first(both: Tensor) -> Tensor:
    """[E, 2 * inner, ...] whose gate and up channels alternate, as a contiguous stack with the gate's first."""
    return torch.cat([both[:, ::2], both[:, 1::2]], 1).contiguous()


def _plain_type(tensor: Tensor) -> Tensor:
    """Many torch operations lack the 8-bit float types."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def stack(read: ReadExpert, count: int, spare: int = 0) -> Matrix:
    """Stacks matrices one by one, so that the device never holds a layer twice.

    `spare` matrices of zeros follow them.
    """
    stacks: Matrix = ()
    for index in range(count):
        matrix = read(index)
        stacks = stacks or tuple(each.new_zeros(count + spare, *each.shape) for each in matrix)
        for stacked, each in zip(stacks, matrix, strict=True):
            stacked[index] = each
    return stacks
