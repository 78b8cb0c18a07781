"""E2M1 weights: NVFP4, with an E4M3 scale for each 16 and a factor for the matrix, and MXFP4, with E8M0 for each 32."""

import math

import torch
from torch import Tensor

from baton.distributed.shards import covering
from baton.kernels.gemm.block_scales import SCALE_BLOCK, powers_of_two
from baton.kernels.gemm.packed.layout import Quantized
from baton.kernels.moe.fp4.weights import NVFP4_BLOCK
from baton.models.loading.weights import Weights
from baton.models.quantization.method import Mlp, ReadExpert, Region, RoutedExperts, gate_first
from baton.models.quantization.packed import Packed, nibbles

RANDOM_RMS = 2.9  # of uniformly drawn codes


class Nvfp4(Packed):
    """ModelOpt stores the matrix's factor. compressed-tensors stores its `inverse`, under other names."""

    code, byte_scales = "e2m1", True
    scale_names = ("weight_scale",)

    def __init__(self, weights: Weights, dtype: torch.dtype, *, inverse: bool) -> None:
        super().__init__(weights, dtype, NVFP4_BLOCK)
        self._inverse, self.reads_stacked = inverse, not inverse

    def read(self, region: Region) -> Quantized:
        values, whole = ("weight_packed", "weight_global_scale") if self._inverse else ("weight", "weight_scale_2")
        codes, mean = nibbles(self._read_columns(region, values, torch.uint8, 2)), region.inputs**-0.5 / RANDOM_RMS
        scales = self._read_columns(region, "weight_scale", torch.float8_e4m3fn, NVFP4_BLOCK, 1)
        factor = self._weights.read(f"{region.name}.{whole}", (), torch.float32, mean=mean ** (1 - 2 * self._inverse))
        factor = 1 / factor if self._inverse else factor
        return self._assemble(region, codes, scales.view(torch.float8_e4m3fn).float(), factor=factor)


class Mxfp4(Packed):
    """compressed-tensors and ModelOpt differ only in the name of the `values`."""

    code, byte_scales = "e2m1", True
    scale_names = ("weight_scale",)

    def __init__(self, weights: Weights, dtype: torch.dtype, values: str = "weight_packed") -> None:
        super().__init__(weights, dtype, SCALE_BLOCK)
        self._values = values

    def read(self, region: Region) -> Quantized:
        pairs = self._read_columns(region, self._values, torch.uint8, 2)
        exponents = self._read_columns(
            region, "weight_scale", torch.uint8, SCALE_BLOCK, _random_exponent(region.inputs)
        )
        return self._assemble(region, nibbles(pairs), powers_of_two(exponents))


class StackedMxfp4(Mxfp4):
    """As gpt-oss stores it: only experts are quantised, a tensor holds all of them, and gate and up rows alternate."""

    def experts(self, prefix: str, mlp: Mlp, held: range, count: int, own: range) -> RoutedExperts:
        up, down = mlp.stacked_regions(prefix, own)
        ups, downs = tuple(map(gate_first, self._read_stack(up, held, count))), self._read_stack(down, held, count)

        def reader(region: Region, pairs: Tensor, exponents: Tensor) -> ReadExpert:
            return lambda index: self._assemble(region, nibbles(pairs[index]), powers_of_two(exponents[index]))

        biases = self._read_expert_biases(prefix, mlp, held, count, own)
        return self._experts(len(held), reader(up, *ups), reader(down, *downs), mlp.activation, biases)

    def _read_stack(self, region: Region, held: range, count: int) -> tuple[Tensor, Tensor]:
        """Pairs of codes [experts, rows, blocks, 16], and E8M0 bytes [experts, rows, blocks]."""
        region.require_whole_blocks(SCALE_BLOCK)
        shape, mean = (count, region.outputs, region.inputs // SCALE_BLOCK), _random_exponent(region.inputs)
        read, shard = self._weights.read, {0: [held], 1: region.rows, 2: [covering(region.columns, SCALE_BLOCK)]}
        pairs = read(f"{region.name}_blocks", (*shape, SCALE_BLOCK // 2), torch.uint8, shard=shard)
        return pairs, read(f"{region.name}_scales", shape, torch.uint8, mean=mean, shard=shard)


def _random_exponent(inputs: int) -> int:
    return 127 + round(math.log2(inputs**-0.5 / RANDOM_RMS))
