"""The ways in which a checkpoint may store its matrices, and the product that suits each."""

import math
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from baton.distributed.shards import matrix_shard
from baton.errors import CheckpointError
from baton.kernels.gemm.block_fp8 import BlockStack, block_linear
from baton.kernels.gemm.block_scales import SCALE_BLOCK
from baton.models.base import ModelSource
from baton.models.layers.linear import RANDOM_STD, Fp8Linear, random_scale, spread_scales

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

    def unit(self, width: int) -> int:
        """The input `width` of a matrix may be cut at multiples of this."""
        return _TILE if self is Storage.FLOAT_128 and width > _TILE else SCALE_BLOCK


def load_linear(
    source: ModelSource,
    storage: Storage,
    parts: dict[str, int],
    in_features: int,
    groups: int = 1,
    *,
    rows: range | None = None,
    columns: range | None = None,
) -> Linear:
    """One product for all of `parts`, with the arguments of `Fp8Linear.load`. FLOAT_128 takes no groups."""
    if storage.e8m0_tile:
        return Fp8Linear.load(source, parts, in_features, groups, storage.e8m0_tile, rows=rows, columns=columns)
    matrix = read_stack(source, storage, [parts], in_features, rows=rows, columns=columns)
    if matrix.scales is None:
        weight = matrix.values[0]
        return partial(functional.linear, weight=weight) if groups == 1 else partial(_grouped_linear, weight, groups)
    bits = matrix.scales[0].view(torch.int32)
    if ((bits & 0x7FFFFF != 0) | (bits <= 0)).any():
        return partial(block_linear, matrix=matrix)
    # Powers of two fold into the values, which takes scales out of the product's inner loop.
    exponents = (bits >> 23).to(torch.uint8).repeat_interleave(matrix.scale_rows, 0)[: matrix.values.shape[1]]
    by_block = spread_scales(exponents, 1, columns or range(in_features), _TILE, SCALE_BLOCK)
    return Fp8Linear.pack(source, ", ".join(parts), matrix.values[0], by_block, 1)


def read_stack(
    source: ModelSource,
    storage: Storage,
    matrices: list[dict[str, int]],
    in_features: int,
    *,
    rows: range | None = None,
    columns: range | None = None,
) -> BlockStack:
    """PLAIN or FLOAT_128 matrices of one shape. Each is joined from parts: checkpoint prefixes with their widths."""
    read, columns = source.weights.read, columns or range(in_features)
    widths = [len(rows or range(width)) for width in matrices[0].values()]
    plain, scale_rows = storage is Storage.PLAIN, math.gcd(_TILE, rows.start if rows else 0, *widths[:-1])
    if not plain and (scale_rows % 32 or in_features % storage.unit(in_features)):
        name, width = next(iter(matrices[0].items()))
        raise CheckpointError(f"tensor {name}.weight: shape {[width, in_features]} is not supported in FP8")
    dtype, std = (source.dtype, in_features**-0.5) if plain else (torch.float8_e4m3fn, RANDOM_STD)
    values = torch.empty(len(matrices), sum(widths), len(columns), dtype=dtype, device=source.device)
    for matrix, parts in zip(values, matrices, strict=True):
        for place, (name, width) in zip(matrix.split(widths), parts.items(), strict=True):
            shard = matrix_shard(rows or range(width), columns)
            place.copy_(read(f"{name}.weight", (width, in_features), dtype, std=std, shard=shard))
    if plain:
        return BlockStack(values, None)

    def read_scales(name: str, width: int) -> Tensor:
        own, tiles = rows or range(width), (-(-width // _TILE), -(-in_features // _TILE))
        shard = matrix_shard(own, columns, _TILE, _TILE)
        scales = read(f"{name}.weight_scale_inv", tiles, torch.float32, mean=random_scale(in_features), shard=shard)
        return spread_scales(scales, 0, own, _TILE, scale_rows)

    joined = [torch.cat([read_scales(name, width) for name, width in parts.items()]) for parts in matrices]
    return BlockStack(values, torch.stack(joined), scale_rows)


def _grouped_linear(weight: Tensor, groups: int, x: Tensor) -> Tensor:
    return torch.einsum("tgk,gnk->tgn", x.unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1))).flatten(1)
