"""Random FP8 and FP4 tensors in the checkpoint's format, and their values worked out from the format's definition."""

from pathlib import Path

import torch

from baton.config.schema import ModelConfig
from baton.distributed.shards import take
from baton.models.base import ModelSource
from baton.models.layers.moe import MoE, SharedExpert
from baton.models.layers.routers import load_v4_router
from baton.models.quantization.method import Mlp

V41_FORMAT = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32], "expert_dtype": "fp4"}}
NAMES = ("w1", "w3", "w2")
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


class StoredMatrices:
    """A source of weights. Each row's scales cover `span` + 1 powers of two, or for NVFP4 are any at all."""

    def __init__(self, device, span=3, nvfp4=False):
        self.device, self.span, self.nvfp4, self.tensors = device, span, nvfp4, {}
        self.generator = torch.Generator(device).manual_seed(0)

    def source(self, dtype):
        return ModelSource(Path(), V41_FORMAT, self, ModelConfig(), self.device, dtype)

    def normal(self, *shape):
        return torch.randn(shape, device=self.device, generator=self.generator)

    def read(self, name, shape, dtype, *, mean=0, std=0, shard=None):
        if name not in self.tensors:
            self.tensors[name] = self._draw(name, shape, dtype, mean, std)
        return take(self.tensors[name], shard).to(dtype)

    def lacks(self, name):
        return name.endswith(".scale" if self.nvfp4 else ".weight_scale")

    def is_plain(self, name):
        return False

    def names(self):
        return []

    def _draw(self, name, shape, dtype, mean, std):
        if name.endswith(".weight_scale"):
            return self._integers(127, shape).view(dtype)
        if name.endswith(".weight_scale_2"):
            return (1 + self.normal().abs()) * 2e-4
        if dtype in (torch.int8, torch.uint8):
            return self._integers(256, shape).view(dtype)
        if dtype == torch.float8_e8m0fnu:
            below = self._integers(self.span + 1, shape)
            below[:, 0], below[:, -1] = self.span, 0
            largest = 127 + int(torch.tensor(mean).log2().round()) + self._integers(2, (shape[0], 1))
            return (largest - below).view(dtype)
        return (self.normal(*shape) * (std or 0.3)).to(dtype)

    def _integers(self, end, shape):
        return torch.randint(end, shape, dtype=torch.uint8, device=self.device, generator=self.generator)

    def matrix(self, name):
        weight = self.tensors[f"{name}.weight"]
        if weight.dtype == torch.uint8:
            scales = self.tensors[f"{name}.weight_scale"].double().repeat_interleave(16, 1)
            scales *= self.tensors[f"{name}.weight_scale_2"]
        else:
            scales = torch.exp2(self.tensors[f"{name}.scale"].view(torch.uint8).double() - 127).repeat_interleave(32, 1)
        if weight.dtype == torch.float8_e4m3fn:
            return weight.double() * scales.repeat_interleave(32, 0)[: len(weight)]
        pairs = weight.view(torch.uint8).long()
        return torch.tensor(E2M1, device=self.device)[torch.stack([pairs % 16, pairs // 16], 2).flatten(1)] * scales


def v41_moe(source, hidden, inner, experts, top_k, scaling, limit):
    router = load_v4_router(source, "ffn", hidden=hidden, experts=experts, top_k=top_k, scaling=scaling, normalise=True)
    return MoE(source, "ffn", router, Mlp(hidden, inner, NAMES, limit), SharedExpert("shared_experts", inner))


def fp4_experts(source, count, hidden, inner, limit):
    mlp = Mlp(hidden, inner, NAMES, limit)
    return source.quantization.of_experts("e", mlp).experts("e", mlp, range(count), count, range(inner)).stacks


def worst_row_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)).max().item()
