"""The linear layer, in any weight format."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from baton.models.base import ModelSource
from baton.models.quantization.method import Matrix, Product, QuantMethod, Region, join
from baton.models.quantization.unquantized import plain_product


class Part(NamedTuple):
    """One stored matrix of a layer."""

    name: str  # the prefix of its tensors
    outputs: int
    rows: range | Sequence[range] | None = None  # those that this rank holds; None is all
    order: Tensor | None = None  # rearranges the held rows

    def region(self, inputs: int, columns: range | None = None) -> Region:
        rows = self.rows or range(self.outputs)
        runs = [rows] if isinstance(rows, range) else rows
        return Region(self.name, self.outputs, inputs, runs, columns or range(inputs))


class Linear:
    def __init__(
        self,
        source: ModelSource,
        inputs: int,
        *parts: Part,
        columns: range | None = None,
        groups: int = 1,
        bias: bool = False,
        quantized: bool = True,
    ) -> None:
        """The parts' outputs lie side by side, and one product serves all neighbours that have the same format.

        With `columns`, the result is one term of a sum over ranks, and the term of the first columns has the bias.
        With `groups`, output slice g is made from input slice g. Without `quantized`, the matrices are plain floats
        in every checkpoint.
        """
        quantization, products = source.quantization, []
        method_of = quantization.of_matrix if quantized else lambda name: quantization.plain
        for method, neighbours in itertools.groupby(parts, lambda part: method_of(part.name)):
            run = list(neighbours)
            matrix = join([_read(method, part, inputs, columns) for part in run])
            offset = torch.cat([_read_bias(source, part) for part in run]) if bias else None
            offset = None if columns and columns.start else offset
            if method is quantization.plain:  # its kernel adds the bias
                product = plain_product(matrix[0], offset, groups)
            else:
                product = method.product(", ".join(part.name for part in run), matrix, groups)
                product = product if offset is None else product.with_bias(offset)
            products.append(product)
        self.product = products[0] if len(products) == 1 else _SideBySide(products)

    def __call__(self, x: Tensor) -> Tensor:
        return self.product(x)


def read_dequantized(source: ModelSource, inputs: int, part: Part) -> Tensor:
    method = source.quantization.of_matrix(part.name)
    return method.dequantize(_read(method, part, inputs, None))


def _read(method: QuantMethod, part: Part, inputs: int, columns: range | None) -> Matrix:
    matrix = method.read(part.region(inputs, columns))
    return matrix if part.order is None else tuple(each[part.order] for each in matrix)


def _read_bias(source: ModelSource, part: Part) -> Tensor:
    shard = {0: part.region(1).rows}
    bias = source.weights.read(f"{part.name}.bias", (part.outputs,), source.dtype, std=0.1, shard=shard)
    return bias if part.order is None else bias[part.order]


@dataclass(frozen=True)
class _SideBySide(Product):
    products: list[Product]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([product(x) for product in self.products], 1)
