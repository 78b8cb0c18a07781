"""The ways in which a checkpoint may store its matrices, and the product that suits each."""

import math
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from baton.errors import CheckpointError
from baton.kernels.block_products import BlockStack, block_linear
from baton.models.base import ModelSource
from baton.models.layers.linear import RANDOM_STD, Fp8Linear, random_scale

Linear = Callable[[Tensor], Tensor]
_TILE = 128


class Storage(Enum):
    PLAIN = auto()  # floats
    E8M0_32 = auto()  # E4M3, with an E8M0 `.scale` for each 32 x 32 tile; routed experts are FP4
    E8M0_128 = auto()  # the same with 128 x 128 tiles
    FLOAT_128 = auto()  # E4M3, with a float32 `.weight_scale_inv` for each 128 x 128 tile

    @property
    def e8m0_tile(self) -> int | None:
        return {Storage.E8M0_32: 32, Storage.E8M0_128: _TILE}.get(self)


def load_linear(
    source: ModelSource, storage: Storage, parts: dict[str, int], in_features: int, groups: int = 1
) -> Linear:
    """One product for all of `parts`, with the arguments of `Fp8Linear.load`. FLOAT_128 takes no groups."""
    if storage.e8m0_tile:
        return Fp8Linear.load(source, parts, in_features, groups, storage.e8m0_tile)
    matrix = read_stack(source, storage, [parts], in_features)
    if matrix.scales is None:
        weight = matrix.values[0]
        return partial(functional.linear, weight=weight) if groups == 1 else partial(_grouped_linear, weight, groups)
    bits = matrix.scales[0].view(torch.int32)
    if ((bits & 0x7FFFFF != 0) | (bits <= 0)).any():
        return partial(block_linear, matrix=matrix)
    # Powers of two fold into the values, which takes scales out of the product's inner loop.
    exponents = (bits >> 23).to(torch.uint8).repeat_interleave(matrix.scale_rows, 0)[: matrix.values.shape[1]]
    return Fp8Linear.pack(source, ", ".join(parts), matrix.values[0], exponents, 1, _TILE)


def read_stack(source: ModelSource, storage: Storage, matrices: list[dict[str, int]], in_features: int) -> BlockStack:
    """PLAIN or FLOAT_128 matrices of one shape. Each is joined from parts: checkpoint prefixes with their widths."""
    read, widths = source.weights.read, list(matrices[0].values())
    plain, scale_rows = storage is Storage.PLAIN, math.gcd(_TILE, *widths[:-1])
    if not plain and (scale_rows % 32 or in_features % (_TILE if in_features > _TILE else 32)):
        name = next(iter(matrices[0]))
        raise CheckpointError(f"tensor {name}.weight: shape {[widths[0], in_features]} is not supported in FP8")
    dtype, std = (source.dtype, in_features**-0.5) if plain else (torch.float8_e4m3fn, RANDOM_STD)
    values = torch.empty(len(matrices), sum(widths), in_features, dtype=dtype, device=source.device)
    for matrix, parts in zip(values, matrices, strict=True):
        for rows, name in zip(matrix.split(widths), parts, strict=True):
            rows.copy_(read(f"{name}.weight", tuple(rows.shape), dtype, std=std))
    if plain:
        return BlockStack(values, None)

    def read_scales(name: str, width: int) -> Tensor:
        tiles = -(-width // _TILE), -(-in_features // _TILE)
        scales = read(f"{name}.weight_scale_inv", tiles, torch.float32, mean=random_scale(in_features))
        return scales.repeat_interleave(_TILE // scale_rows, 0)[: -(-width // scale_rows)]

    joined = [torch.cat([read_scales(name, width) for name, width in parts.items()]) for parts in matrices]
    return BlockStack(values, torch.stack(joined), scale_rows)


def _grouped_linear(weight: Tensor, groups: int, x: Tensor) -> Tensor:
    return torch.einsum("tgk,gnk->tgn", x.unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1))).flatten(1)
