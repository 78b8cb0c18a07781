"""DeepSeek's vision tower, and the aligner that brings its patches to the language model's width."""

from typing import Annotated

import torch
from msgspec import Meta, Struct
from torch import Tensor
from torch.nn import functional

from baton.images import Image
from baton.kernels.norm.rms import rms_norm
from baton.models.base import ModelSource
from baton.models.layers.linear import Linear, Part

Count = Annotated[int, Meta(gt=0)]
_NORM_EPS = 1e-6  # unlike the language model's, it is in no config


class TowerConfig(Struct, frozen=True):
    num_hidden_layers: Count
    hidden_size: Count
    num_attention_heads: Count
    intermediate_size: Count
    patch_size: Count
    downsample_ratio: Count
    rope_theta: Annotated[float, Meta(gt=0)]

    def blank_image(self, length: int) -> Image:
        """It gives one vector, and takes `length` positions with its markers."""
        side = self.patch_size * self.downsample_ratio
        return Image(0, length, side, side, bytes(3 * side * side), b"")


class VisionTower:
    def __init__(self, config: TowerConfig, source: ModelSource, output_width: int) -> None:
        self._config, self._device = config, source.device
        width = config.hidden_size
        # Pixels are rounded to bfloat16 whatever the model's type. A table gives every device the same roundings.
        self._levels = ((torch.arange(256) / 255 - 0.5) / 0.5).bfloat16().to(source.device, source.dtype)
        self._embed = _linear(source, "vision.patch_embed.proj", width, 3 * config.patch_size**2)
        self._blocks = [_Block(config, source, f"vision.blocks.{index}") for index in range(config.num_hidden_layers)]
        self._gain = _read_gain(source, "vision.norm", width)
        self._merge = _linear(source, "aligner.w1", output_width, width * config.downsample_ratio**2)
        self._align = _linear(source, "aligner.w2", output_width, output_width)

    def __call__(self, image: Image) -> Tensor:
        """[rows, columns, output width]: one vector for each square of `downsample_ratio` patches a side."""
        patch, ratio = self._config.patch_size, self._config.downsample_ratio
        if image.height % patch or image.width % patch:
            raise ValueError(f"a {image.width}x{image.height} canvas is not made of {patch}x{patch} patches")
        canvas = torch.frombuffer(bytearray(image.pixels), dtype=torch.uint8).to(self._device)
        patches = _squares(self._levels[canvas.int()].view(image.height, image.width, 3), patch)
        rows, columns, _ = patches.shape
        x, turns = self._embed(patches.flatten(0, 1)), self._turns(rows, columns)
        for block in self._blocks:
            x = block(x, turns)
        grid = rms_norm(x, self._gain, _NORM_EPS).view(rows, columns, -1)
        grid = functional.pad(grid, (0, 0, 0, -columns % ratio, 0, -rows % ratio))
        squares = _squares(grid, ratio)
        return self._align(functional.gelu(self._merge(squares.flatten(0, 1)))).unflatten(0, squares.shape[:2])

    def _turns(self, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """Cosines and sines [patches, head width / 2]. Half of the pairs follow the row, and half the column."""
        pairs = self._config.hidden_size // self._config.num_attention_heads // 4
        rates = self._config.rope_theta ** -(torch.arange(pairs, device=self._device) / pairs)
        places = torch.cartesian_prod(*(torch.arange(size, device=self._device) for size in (rows, columns)))
        angles = (places[:, :, None] * rates).flatten(1)
        return angles.cos(), angles.sin()


class _Block:
    def __init__(self, config: TowerConfig, source: ModelSource, prefix: str) -> None:
        width, middle = config.hidden_size, config.intermediate_size
        self._heads = config.num_attention_heads
        self._attention_gain, self._mlp_gain = (_read_gain(source, f"{prefix}.norm{i}", width) for i in (1, 2))
        self._qkv = _linear(source, f"{prefix}.attn.wqkv", 3 * width, width)
        self._output = _linear(source, f"{prefix}.attn.wo", width, width)
        self._up = _linear(source, f"{prefix}.mlp.w1", 2 * middle, width, biased=False)
        self._down = _linear(source, f"{prefix}.mlp.w2", width, middle, biased=False)

    def __call__(self, x: Tensor, turns: tuple[Tensor, Tensor]) -> Tensor:
        qkv = self._qkv(rms_norm(x, self._attention_gain, _NORM_EPS))
        qkv = qkv.view(1, len(x), 3, self._heads, -1).permute(2, 0, 3, 1, 4)
        (cos, sin), (first, second) = turns, qkv[:2].chunk(2, -1)
        queries, keys = torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)
        attended = functional.scaled_dot_product_attention(queries, keys, qkv[2])
        x = x + self._output(attended[0].transpose(0, 1).flatten(1))
        gate, up = self._up(rms_norm(x, self._mlp_gain, _NORM_EPS)).chunk(2, 1)
        return x + self._down(functional.silu(gate) * up)


def _linear(source: ModelSource, name: str, outputs: int, inputs: int, *, biased: bool = True) -> Linear:
    return Linear(source, inputs, Part(name, outputs), bias=biased, quantized=False)


def _read_gain(source: ModelSource, name: str, width: int) -> Tensor:
    return source.weights.read(f"{name}.weight", (width,), source.dtype, mean=1)


def _squares(grid: Tensor, side: int) -> Tensor:
    """Cut [height, width, channels] into squares, each flattened as (channel, y, x)."""
    return grid.unfold(0, side, side).unfold(1, side, side).flatten(2)
