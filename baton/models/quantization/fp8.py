"""E4M3 matrices with a float scale for the whole, for each row, or for each tile."""

import logging
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.distributed.shards import covering
from baton.kernels.gemm.activations import Rows, quantise
from baton.kernels.gemm.block_fp8 import BlockStack, block_linear, block_moe
from baton.kernels.gemm.block_scales import SCALE_BLOCK
from baton.kernels.gemm.fp8 import Fp8Matrix, fp8_linear
from baton.kernels.gemm.packed.layout import Quantized
from baton.kernels.sizes import cdiv
from baton.models.loading.weights import Weights
from baton.models.quantization.method import Matrix, Mlp, Product, Region, RoutedExperts
from baton.models.quantization.packed import Packed

logger = logging.getLogger(__name__)

TILE = 128
_LEAST_BAND = 64  # rows to which the block kernel gives one scale
PER_TENSOR, PER_ROW = (0, 0), (1, 0)  # as tiles
_RANDOM_STD = 64  # of random E4M3 values, which overflow past 448


class Fp8Product(Product):
    """The fastest FP8 kernel, which has no scale inside its sum."""

    def __init__(self, matrix: Fp8Matrix) -> None:
        self.matrix, self.takes_rounded_rows = matrix, matrix.folded

    @classmethod
    def fold(cls, name: str, values: Tensor, exponents: Tensor, groups: int, dtype: torch.dtype) -> "Fp8Product":
        """From E4M3 bytes [N, K] and an E8M0 byte for each 32 weights of a row."""
        fold = dtype != torch.float32
        matrix = Fp8Matrix.pack(values.view(torch.float8_e4m3fn), exponents.contiguous(), groups, fold=fold)
        if fold and not matrix.folded:
            warn_unfolded(name)
        return cls(matrix)

    def __call__(self, x: Tensor) -> Tensor:
        return self.of_rows(quantise(x, self.matrix.groups) if self.matrix.folded else Rows.unrounded(x))

    def of_rows(self, x: Rows) -> Tensor:
        return fp8_linear(x, self.matrix)


@dataclass
class _BlockProduct(Product):
    stack: BlockStack
    takes_rounded_rows: bool

    def __call__(self, x: Tensor) -> Tensor:
        return self.of_rows(quantise(x) if self.takes_rounded_rows else Rows.unrounded(x))

    def of_rows(self, x: Rows) -> Tensor:
        return block_linear(x, self.stack)


@dataclass
class BlockExperts(RoutedExperts):
    up: BlockStack
    down: BlockStack
    limit: float
    takes_rounded_rows: bool

    def __call__(self, x: Rows, chosen: Tensor, weights: Tensor, among: int | None) -> Tensor:
        return block_moe(x, chosen, weights, self.up, self.down, self.limit, among)


class Fp8(Packed):
    """Activations are rounded to E4M3 where the checkpoint is meant for that, and a kernel has its scales.

    Otherwise the weights are widened, like those of the other packed formats.
    """

    code = "e4m3"
    scale_names: tuple[str, ...] = ("weight_scale",)

    def __init__(
        self,
        weights: Weights,
        dtype: torch.dtype,
        tile: tuple[int, int],
        *,
        rounds_inputs: bool = True,
        ue8m0: bool = False,
    ) -> None:
        """A side of 0 makes the `tile` as long as the matrix. With `ue8m0`, random scales are powers of two."""
        super().__init__(weights, dtype, tile[1])
        self._height, self._rounds_inputs, self._ue8m0 = tile[0], rounds_inputs, ue8m0
        self.reads_stacked |= tile == PER_TENSOR  # ModelOpt lays out its other scales differently from the values

    def read(self, region: Region) -> Quantized:
        values, mean = read_e4m3(self._weights, region), random_scale(region.inputs) * (1 if self._ue8m0 else 0.9)
        stored = (name for name in self.scale_names if not self._weights.lacks(f"{region.name}.{name}"))
        name = next(stored, self.scale_names[0])
        tile = self._height or region.outputs, self._width(region)
        return self._assemble(region, values, self._read_tiles(region, name, torch.float32, tile, mean))

    def product(self, name: str, matrix: Matrix, groups: int) -> Product:
        values, scales, *_ = matrix
        if self._rounds(values.shape[1], scales.shape[1]):
            bits = scales.view(torch.int32)
            if ((bits & 0x7FFFFF == 0) & (bits > 0)).all():  # powers of two, which fold into the values
                blocks = values.shape[1] // SCALE_BLOCK
                exponents = (bits >> 23).to(torch.uint8).repeat_interleave(blocks // scales.shape[1], 1)
                return Fp8Product.fold(name, values, exponents, groups, self._dtype)
            if scales.shape[1] == 1 and self._dtype != torch.float32:
                return Fp8Product(Fp8Matrix(values.view(torch.float8_e4m3fn), scales.flatten(), groups))
            if groups == 1 and (stack := _block_stack(values[None], scales[None])):
                return _BlockProduct(stack, self._dtype != torch.float32)
        return super().product(name, matrix, groups)

    def experts(self, prefix: str, mlp: Mlp, held: range, count: int, own: range) -> RoutedExperts:
        is_tiled = self._height == self._group == TILE and mlp.inner % _LEAST_BAND == 0
        # The block kernel has neither biases nor gpt-oss's activation.
        if is_tiled and not mlp.bias and self._fits_tiles(range(mlp.hidden)) and self._fits_tiles(own):
            up, down = (_block_stack(*stack[:2]) for stack in self._read_stacks(prefix, mlp, held, count, own))
            assert up and down
            return BlockExperts(up, down, mlp.activation.limit, self._dtype != torch.float32)
        return super().experts(prefix, mlp, held, count, own)

    def _rounds(self, depth: int, scales: int) -> bool:
        """Whether an FP8 kernel takes rows of `depth` weights that have so many scales."""
        return self._rounds_inputs and depth % SCALE_BLOCK == 0 and (scales == 1 or depth == scales * TILE)

    def _fits_tiles(self, columns: range) -> bool:
        is_banded = columns.start % _LEAST_BAND == columns.stop % _LEAST_BAND == 0
        return is_banded and self._rounds(len(columns), len(covering(columns, TILE)))


class TransformersFp8(Fp8):
    """`quant_method: fp8`, whose scales go by either name."""

    scale_names = ("weight_scale_inv", "weight_scale")
    reads_stacked = True


def _block_stack(values: Tensor, scales: Tensor) -> BlockStack | None:
    """Keeps one scale for each band of rows. Bands are as tall as the tiles, unless joins or cuts have split those."""

    def is_banded(height: int) -> bool:
        return torch.equal(scales[:, ::height].repeat_interleave(height, 1)[:, : scales.shape[1]], scales)

    height = next(filter(is_banded, (TILE, _LEAST_BAND)), None)
    if height is None or scales.shape[2] != cdiv(values.shape[2], TILE):
        return None
    return BlockStack(values.view(torch.float8_e4m3fn), scales[:, ::height].contiguous(), height)


def read_e4m3(weights: Weights, region: Region) -> Tensor:
    """The region's E4M3 values as uint8, because many torch operations lack the 8-bit float types."""
    name, dtype = f"{region.name}.weight", torch.float8_e4m3fn
    return weights.read(name, region.shape, dtype, std=_RANDOM_STD, shard=region.shard()).view(torch.uint8)


def random_scale(inputs: int) -> float:
    """The power of two with which a matrix of random E4M3 values about keeps the size of its input."""
    return 2.0 ** round(math.log2(inputs**-0.5 / _RANDOM_STD))


def warn_unfolded(name: str) -> None:
    logger.warning("%s: scales span too wide a range for FP8 arithmetic; using the exact kernel, which is slower", name)
