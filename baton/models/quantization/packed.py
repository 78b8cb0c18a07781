"""What the formats share whose weights stay packed on a GPU, and meet unrounded activations.

A CPU has no kernel for them, so there they are dequantised as they load.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.errors import CheckpointError
from baton.kernels import dispatch
from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.packed import PackedExperts, PackedStack, packed_linear, packed_moe
from baton.kernels.gemm.packed.layout import LEAST_GROUP, Code, Quantized, dequantize
from baton.kernels.gemm.paired_rows import RUN
from baton.kernels.moe.plain import Experts
from baton.kernels.moe.swiglu import ExpertBiases, Swiglu
from baton.models.loading.weights import Weights
from baton.models.quantization.method import (
    Matrix,
    Mlp,
    Product,
    QuantMethod,
    ReadExpert,
    Region,
    RoutedExperts,
    stack,
)
from baton.models.quantization.unquantized import PlainExperts, plain_product

_LEAST_UNIT = 32


@dataclass(frozen=True)
class PackedProduct(Product):
    matrix: PackedStack

    def __call__(self, x: Tensor) -> Tensor:
        return packed_linear(x, self.matrix)

    def with_bias(self, bias: Tensor) -> Product:
        return PackedProduct(replace(self.matrix, bias=bias.float()[None]))

    def with_gated_silu(self) -> Product | None:
        return None if self.matrix.rows % (2 * RUN.value) else PackedProduct(self.matrix.gated(Swiglu()))


@dataclass(frozen=True)
class _GroupedProduct(Product):
    matrices: list[PackedStack]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat(list(map(packed_linear, x.chunk(len(self.matrices), 1), self.matrices)), 1)


@dataclass(frozen=True)
class PackedRoutedExperts(RoutedExperts):
    stacks: PackedExperts

    def __call__(self, x: Rows, chosen: Tensor, weights: Tensor, among: int | None) -> Tensor:
        return packed_moe(x.values, chosen, weights, self.stacks, among)


class Packed(QuantMethod):
    """A matrix is read as `Quantized`."""

    code: Code
    byte_scales = False

    def __init__(self, weights: Weights, dtype: torch.dtype, group: int) -> None:
        """`group` weights of a row share a scale, and 0 is the whole row."""
        super().__init__(weights, dtype)
        if group % LEAST_GROUP:
            raise CheckpointError(f"quantization_config: a group of {group} weights is no multiple of {LEAST_GROUP}")
        self._group = group

    def unit(self, width: int) -> int:
        unit = math.lcm(self._group or 1, _LEAST_UNIT)
        return unit if width > unit else _LEAST_UNIT

    @abstractmethod
    def read(self, region: Region) -> Quantized: ...

    def dequantize(self, matrix: Matrix) -> Tensor:
        return dequantize(Quantized(*matrix), self.code).to(self._dtype)

    def product(self, name: str, matrix: Matrix, groups: int) -> Product:
        if not dispatch.runs_triton(matrix[0]):
            return plain_product(self.dequantize(matrix), None, groups)
        slices = [
            self._pack(1, [part].__getitem__) for part in zip(*(each.chunk(groups) for each in matrix), strict=True)
        ]
        return PackedProduct(slices[0]) if groups == 1 else _GroupedProduct(slices)

    def experts(self, prefix: str, mlp: Mlp, held: range, count: int, own: range) -> RoutedExperts:
        mlp.regions(f"{prefix}.{held[0]}", own)[2].require_whole_blocks(RUN.value)
        stored = prefix, mlp, held, count, own
        return self._experts(
            len(held), *self._expert_readers(*stored), mlp.activation, self._read_expert_biases(*stored)
        )

    def _experts(
        self, count: int, read_up: ReadExpert, read_down: ReadExpert, activation: Swiglu, biases: ExpertBiases | None
    ) -> RoutedExperts:
        """`read_up` gives the gate's rows first."""
        if not dispatch.runs_triton(read_down(0)[0]):
            return PlainExperts(
                Experts(self._floats(count, read_up), self._floats(count, read_down), activation, biases)
            )
        up_bias, down_bias = biases or (None, None)
        up = self._pack(count, read_up, up_bias).gated(activation)
        return PackedRoutedExperts(PackedExperts(up, self._pack(count, read_down, down_bias)))

    def _floats(self, count: int, read: ReadExpert) -> Tensor:
        return stack(lambda index: (self.dequantize(read(index)),), count)[0]

    def _pack(self, count: int, read: ReadExpert, bias: Tensor | None = None) -> PackedStack:
        def read_quantized(index: int) -> Quantized:
            return Quantized(*read(index))

        return PackedStack.pack(count, read_quantized, self.code, self._dtype, byte_scales=self.byte_scales, bias=bias)

    def _width(self, region: Region) -> int:
        """Of a group."""
        return self._group or region.inputs

    def _assemble(
        self, region: Region, codes: Tensor, scales: Tensor, zeros: Tensor | int = 0, factor: Tensor | float = 1.0
    ) -> Quantized:
        """`scales` and `zeros` are of the groups that the region touches.

        Groups are divided until they are a power of two wide, and the first starts with the region.
        """
        if not isinstance(zeros, Tensor):
            zeros = torch.full_like(scales, zeros, dtype=torch.uint8)
        group, start = self._group, region.columns.start
        if scales.shape[1] > 1 and (fine := math.gcd(group & -group, start)) < group:
            if fine < LEAST_GROUP:
                raise CheckpointError(f"{region.name}: its inputs can be sharded only at multiples of {LEAST_GROUP}")
            groups = [column // group - start // group for column in region.columns[::fine]]
            scales, zeros = scales[:, groups], zeros[:, groups]
        return Quantized(codes, scales, zeros, factor * scales.new_ones(len(codes)))


def nibbles(packed: Tensor) -> Tensor:
    """The four-bit values of each row as uint8, those of the low bits first."""
    pairs = packed.flatten().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], 1).view(len(packed), -1)


def within(values: Tensor, run: range, tile: int) -> Tensor:
    """The columns `run` of a tensor that holds only the tiles which cover it."""
    return values.narrow(1, run.start % tile, len(run))
