"""Matrices of plain floats."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from baton.kernels import dispatch
from baton.kernels.gemm import onednn
from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.dense import DenseMatrix, dense_linear
from baton.kernels.gemm.paired_rows import RUN, pair_rows
from baton.kernels.moe.plain import Experts, plain_moe
from baton.models.quantization.method import (
    Matrix,
    Mlp,
    Product,
    QuantMethod,
    Region,
    RoutedExperts,
    gate_first,
    stores_stacked,
)

_UNIT = 16  # tensor cores are slow on rows that are not aligned


@dataclass(frozen=True)
class PlainProduct(Product):
    matrix: DenseMatrix
    groups: int = 1

    def __call__(self, x: Tensor) -> Tensor:
        return dense_linear(x if self.groups == 1 else x.unflatten(1, (self.groups, -1)), self.matrix)

    def with_gated_silu(self) -> Product | None:
        values, bias, _ = self.matrix
        if len(values) % (2 * RUN.value):
            return None
        paired_bias = None if bias is None else pair_rows(*bias.chunk(2))
        return PlainProduct(DenseMatrix(pair_rows(*values.chunk(2)), paired_bias, gated=True))


@dataclass(frozen=True)
class _PrepackedProduct(Product):
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return onednn.linear(x, self.weight, self.bias)


def plain_product(weight: Tensor, bias: Tensor | None, groups: int) -> Product:
    if groups == 1 and onednn.takes(weight) and not dispatch.runs_triton(weight):
        return _PrepackedProduct(onednn.prepack(weight), bias)
    return PlainProduct(DenseMatrix(weight.contiguous(), bias), groups)


@dataclass(frozen=True)
class PlainExperts(RoutedExperts):
    stacks: Experts

    def __call__(self, x: Rows, chosen: Tensor, weights: Tensor, among: int | None) -> Tensor:
        return plain_moe(x.values, chosen, weights, self.stacks, among)


class Unquantized(QuantMethod):
    def unit(self, width: int) -> int:
        return _UNIT

    def read(self, region: Region) -> Matrix:
        name, std = f"{region.name}.weight", region.inputs**-0.5
        return (self._weights.read(name, region.shape, self._dtype, std=std, shard=region.shard()),)

    def dequantize(self, matrix: Matrix) -> Tensor:
        return matrix[0]

    def product(self, name: str, matrix: Matrix, groups: int) -> Product:
        return plain_product(matrix[0], None, groups)

    def experts(self, prefix: str, mlp: Mlp, held: range, count: int, own: range) -> RoutedExperts:
        return PlainExperts(self.read_experts(prefix, mlp, held, count, own))

    def read_experts(self, prefix: str, mlp: Mlp, held: range, count: int, own: range, spare: int = 0) -> Experts:
        """With `spare` experts of zeros after the others."""

        def read(name: str, rows: int, columns: int, axis: int, *runs: range) -> Tensor:
            shape, shard, std = (count, rows, columns), {0: [held], axis: runs}, mlp.hidden**-0.5
            stack = self._weights.read(f"{prefix}.{name}", shape, self._dtype, std=std, shard=shard)
            return functional.pad(stack, (0, 0, 0, 0, 0, spare)) if spare else stack

        if mlp.interleaved and not self._weights.is_plain(f"{prefix}.0.down_proj.weight"):
            gate_up = gate_first(
                read("gate_up_proj", mlp.hidden, 2 * mlp.inner, 2, range(2 * own.start, 2 * own.stop)).mT
            )
            down = read("down_proj", mlp.inner, mlp.hidden, 1, own).mT.contiguous()
        elif stores_stacked(self._weights, prefix):
            up_rows = range(mlp.inner + own.start, mlp.inner + own.stop)
            gate_up = read("gate_up_proj", 2 * mlp.inner, mlp.hidden, 1, own, up_rows)
            down = read("down_proj", mlp.hidden, mlp.inner, 2, own)
        else:
            (gate_up,), (down,) = self._read_stacks(prefix, mlp, held, count, own, spare)
        return Experts(gate_up, down, mlp.activation, self._read_expert_biases(prefix, mlp, held, count, own))

    def add_pieces(self, experts: Experts, first: int, prefix: str, mlp: Mlp, own: range) -> None:
        """Cut the run `own` of a wider SwiGLU into the spare experts from `first` on, whose outputs then sum to its."""
        width = experts.down.shape[2]
        gates, ups, downs = (self.read(region)[0] for region in mlp.regions(prefix, own))
        pieces = zip(gates.split(width), ups.split(width), downs.split(width, 1), strict=True)
        for index, (gate, up, down) in enumerate(pieces, first):
            rows = len(gate)
            experts.gate_up[index, :rows], experts.gate_up[index, width : width + rows] = gate, up
            experts.down[index, :, :rows] = down
