"""E4M3 matrices with a float scale for each 128 x 128 tile."""

import logging
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.errors import CheckpointError
from baton.kernels.gemm.activations import Rows, quantise
from baton.kernels.gemm.block_fp8 import BlockStack, block_linear, block_moe
from baton.kernels.gemm.block_scales import SCALE_BLOCK
from baton.kernels.gemm.fp8 import Fp8Matrix, fp8_linear
from baton.models.loading.weights import Weights
from baton.models.quantization.method import Matrix, Mlp, Product, QuantMethod, Region, RoutedExperts

logger = logging.getLogger(__name__)

TILE = 128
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


@dataclass(frozen=True)
class _BlockProduct(Product):
    stack: BlockStack

    def __call__(self, x: Tensor) -> Tensor:
        return block_linear(x, self.stack)


@dataclass(frozen=True)
class BlockExperts(RoutedExperts):
    up: BlockStack
    down: BlockStack
    limit: float

    def __call__(self, x: Rows, chosen: Tensor, weights: Tensor, among: int | None) -> Tensor:
        return block_moe(x.values, chosen, weights, self.up, self.down, self.limit, among)


class Fp8(QuantMethod):
    """A matrix is read as E4M3 bytes [N, K] and float32 scales [N, K / 128]."""

    scale_names = ("weight_scale_inv",)

    def unit(self, width: int) -> int:
        return TILE if width > TILE else SCALE_BLOCK

    def read(self, region: Region) -> Matrix:
        values = read_e4m3(self._weights, region, self.unit(region.inputs))
        mean = random_scale(region.inputs)
        return values, self._read_tiles(region, "weight_scale_inv", torch.float32, (TILE, TILE), mean)

    def dequantize(self, matrix: Matrix) -> Tensor:
        values, scales = matrix
        return BlockStack(values.view(torch.float8_e4m3fn)[None], scales[None], 1).dequantised(0).to(self._dtype)

    def product(self, name: str, matrix: Matrix, groups: int) -> Product:
        values, scales = matrix
        bits = scales.view(torch.int32)
        if ((bits & 0x7FFFFF == 0) & (bits > 0)).all():  # powers of two, which fold into the values
            exponents = (bits >> 23).to(torch.uint8).repeat_interleave(TILE // SCALE_BLOCK, 1)
            return Fp8Product.fold(name, values, exponents[:, : values.shape[1] // SCALE_BLOCK], groups, self._dtype)
        assert groups == 1, "only the DeepSeek-V4 families have grouped products, and they refuse this format"
        return _BlockProduct(_block_stack(name, values[None], scales[None]))

    def experts(self, prefix: str, mlp: Mlp, held: range, count: int, own: range) -> RoutedExperts:
        up, down = (_block_stack(prefix, *stack) for stack in self._read_stacks(prefix, mlp, held, own))
        return BlockExperts(up, down, math.inf if mlp.limit is None else mlp.limit)


def _block_stack(name: str, values: Tensor, scales: Tensor) -> BlockStack:
    """Keeps one scale for each band of rows. Bands are as tall as the tiles, unless joins or cuts have split those."""

    def is_banded(height: int) -> bool:
        return torch.equal(scales[:, ::height].repeat_interleave(height, 1)[:, : scales.shape[1]], scales)

    height = next(filter(is_banded, (TILE, 64, 32)), None)
    if height is None:  # the kernel gives one scale to a whole block of outputs
        raise CheckpointError(f"{name}: FP8 matrices can be joined or sharded only at multiples of 32 rows")
    return BlockStack(values.view(torch.float8_e4m3fn), scales[:, ::height].contiguous(), height)


def read_e4m3(weights: Weights, region: Region, unit: int) -> Tensor:
    """The region's E4M3 values as uint8, because many torch operations lack the 8-bit float types."""
    region.require_whole_blocks(unit)
    name, dtype = f"{region.name}.weight", torch.float8_e4m3fn
    return weights.read(name, region.shape, dtype, std=_RANDOM_STD, shard=region.shard()).view(torch.uint8)


def random_scale(inputs: int) -> float:
    """The power of two with which a matrix of random E4M3 values about keeps the size of its input."""
    return 2.0 ** round(math.log2(inputs**-0.5 / _RANDOM_STD))


def warn_unfolded(name: str) -> None:
    logger.warning("%s: scales span too wide a range for FP8 arithmetic; using the exact kernel, which is slower", name)
