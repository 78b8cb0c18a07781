"""Four-bit integers with a scale for each group, and perhaps a zero point, as compressed-tensors and AWQ store them."""

import torch
from torch import Tensor

from baton.distributed.shards import covering, take
from baton.kernels.gemm.packed.layout import Quantized
from baton.kernels.sizes import cdiv
from baton.models.loading.weights import Weights
from baton.models.quantization.method import Region
from baton.models.quantization.packed import Packed, nibbles, within

_PER_WORD = 8
_SYMMETRIC_ZERO = 8
_RANDOM_RMS = 4.6  # of uniformly drawn codes
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's outputs


class PackedInt4(Packed):
    """A word holds eight inputs of a row. A word of zero points holds those of eight rows."""

    scale_names = ("weight_scale",)

    def __init__(self, weights: Weights, dtype: torch.dtype, group: int, *, symmetric: bool) -> None:
        super().__init__(weights, dtype, group)
        self.code = "int4" if symmetric else "uint4"

    def read(self, region: Region) -> Quantized:
        width, mean = self._width(region), region.inputs**-0.5 / _RANDOM_RMS
        packed = self._read_columns(region, "weight_packed", torch.int32, _PER_WORD)
        codes = within(nibbles(packed), region.columns, _PER_WORD)
        scales = self._read_columns(region, "weight_scale", torch.float32, width, mean)
        if self.code == "int4":
            return self._assemble(region, codes, scales, _SYMMETRIC_ZERO)
        shape = cdiv(region.outputs, _PER_WORD), cdiv(region.inputs, width)
        words = self._weights.read(f"{region.name}.weight_zero_point", shape, torch.int32)
        return self._assemble(region, codes, scales, take(nibbles(words.T).T, region.shard(width)))


class Awq(Packed):
    """Every tensor is stored transposed, and a word holds eight outputs."""

    code = "uint4"
    scale_names = ("scales",)

    def read(self, region: Region) -> Quantized:
        width, mean = self._width(region), region.inputs**-0.5 / _RANDOM_RMS
        shape, shard = (cdiv(region.inputs, width), region.outputs), {0: region.shard(width)[1], 1: region.rows}
        scales = self._weights.read(f"{region.name}.scales", shape, torch.float32, mean=mean, shard=shard)
        codes, zeros = self._read_nibbles(region, "qweight", 1), self._read_nibbles(region, "qzeros", width)
        return self._assemble(region, codes, scales.T.contiguous(), zeros)

    def _read_nibbles(self, region: Region, name: str, width: int) -> Tensor:
        """[rows, entries] of a tensor that has an entry for each `width` inputs."""
        shape = cdiv(region.inputs, width), cdiv(region.outputs, _PER_WORD)
        runs = [covering(run, _PER_WORD) for run in region.rows]
        words = self._weights.read(
            f"{region.name}.{name}", shape, torch.int32, shard={0: region.shard(width)[1], 1: runs}
        )
        values = nibbles(words).unflatten(1, (-1, _PER_WORD))[:, :, _AWQ_ORDER].split(list(map(len, runs)), 1)
        pieces = [within(piece.flatten(1), run, _PER_WORD) for piece, run in zip(values, region.rows, strict=True)]
        return torch.cat(pieces, 1).T.contiguous()
