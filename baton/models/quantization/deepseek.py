"""The format of DeepSeek-V4 and V4.1: E4M3 with an E8M0 scale for each tile, and routed experts in MXFP4 or NVFP4."""

import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor

from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.block_scales import SCALE_BLOCK
from baton.kernels.gemm.fp8 import Fp8Matrix
from baton.kernels.gemm.paired_rows import pair_rows
from baton.kernels.moe.fp4 import Fp4Experts, fp4_moe
from baton.kernels.moe.fp4.weights import NVFP4_BLOCK, Fp4Stack
from baton.models.loading.weights import Weights
from baton.models.quantization.fp4 import RANDOM_RMS
from baton.models.quantization.fp8 import Fp8Product, random_scale, read_e4m3, warn_unfolded
from baton.models.quantization.method import Matrix, Mlp, QuantMethod, Region, RoutedExperts

logger = logging.getLogger(__name__)


class FoldedFp4Experts(RoutedExperts):
    def __init__(self, stacks: Fp4Experts) -> None:
        self.stacks, self.takes_rounded_rows = stacks, stacks.up.folded

    def __call__(self, x: Rows, chosen: Tensor, weights: Tensor, among: int | None) -> Tensor:
        return fp4_moe(x, chosen, weights, self.stacks, among)


class DeepSeekFp8Fp4(QuantMethod):
    """A matrix is read as E4M3 bytes [N, K] and E8M0 bytes [N, K / 32]."""

    scale_names = ("scale",)

    def __init__(self, weights: Weights, dtype: torch.dtype, tile: int) -> None:
        super().__init__(weights, dtype)
        self._tile = tile

    def unit(self, width: int) -> int:
        return SCALE_BLOCK

    def read(self, region: Region) -> Matrix:
        region.require_whole_blocks(SCALE_BLOCK)
        tile, columns, values = self._tile, region.columns, read_e4m3(self._weights, region)
        exponents = self._read_tiles(region, "scale", torch.float8_e8m0fnu, (tile, tile), random_scale(region.inputs))
        by_block = exponents.repeat_interleave(tile // SCALE_BLOCK, 1)
        return values, by_block.narrow(1, columns.start % tile // SCALE_BLOCK, len(columns) // SCALE_BLOCK)

    def dequantize(self, matrix: Matrix) -> Tensor:
        return Fp8Matrix(matrix[0].view(torch.float8_e4m3fn), matrix[1], 1).dequantised.to(self._dtype)

    def product(self, name: str, matrix: Matrix, groups: int) -> Fp8Product:
        values, exponents = matrix
        return Fp8Product.fold(name, values, exponents, groups, self._dtype)

    def experts(self, prefix: str, mlp: Mlp, held: range, count: int, own: range) -> FoldedFp4Experts:
        """Reads MXFP4 or NVFP4, going by the layer's tensors: one checkpoint may hold layers of both."""
        regions, lacks = [mlp.regions(f"{prefix}.{expert}", own) for expert in held], self._weights.lacks
        nvfp4 = lacks(f"{regions[0][0].name}.scale") and not lacks(f"{regions[0][0].name}.weight_scale")
        read = self._read_nvfp4 if nvfp4 else self._read_mxfp4
        pack: Callable[..., Fp4Stack] = Fp4Stack.pack_nvfp4 if nvfp4 else Fp4Stack.pack
        for region in regions[0]:
            region.require_whole_blocks(SCALE_BLOCK)
        fold = self._dtype != torch.float32
        up = pack(len(held), lambda index: tuple(map(pair_rows, *map(read, regions[index][:2]))), fold=fold)
        down = pack(len(held), lambda index: read(regions[index][2]), fold=fold)
        if fold and (up.nvfp4 or down.nvfp4):
            logger.warning("%s: NVFP4 scales that are not MXFP4's need the exact kernel, which is slower", prefix)
        elif fold and not (up.folded and down.folded):
            warn_unfolded(prefix)
        return FoldedFp4Experts(Fp4Experts(up, down, math.inf if mlp.limit is None else mlp.limit))

    def _read_mxfp4(self, region: Region) -> Matrix:
        mean = region.inputs**-0.5 / RANDOM_RMS
        pairs = self._read_columns(region, "weight", torch.int8, 2)
        return pairs, self._read_columns(region, "scale", torch.float8_e8m0fnu, SCALE_BLOCK, mean)

    def _read_nvfp4(self, region: Region) -> Matrix:
        pairs = self._read_columns(region, "weight", torch.uint8, 2)
        scales = self._read_columns(region, "weight_scale", torch.float8_e4m3fn, NVFP4_BLOCK)
        return pairs, scales, self._weights.read(f"{region.name}.weight_scale_2", (), torch.float32).expand(len(pairs))
