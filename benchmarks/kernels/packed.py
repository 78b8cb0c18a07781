"""Times Llama-8B's products in each weight format, and gpt-oss-20b's experts: python -m benchmarks.kernels.packed"""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from baton.config.schema import ModelConfig
from baton.kernels.gemm.packed import PackedExperts, packed_moe
from baton.kernels.gemm.packed.reference import packed_moe_torch
from baton.models.base import ModelSource
from baton.models.layers.linear import Linear, Part, read_dequantized
from baton.models.loading.weights import RandomWeights
from baton.models.quantization.method import Mlp
from baton.models.quantization.packed import PackedRoutedExperts
from benchmarks.formats import FORMATS
from benchmarks.kernels.linear import checked_error
from benchmarks.kernels.timing import read_bandwidth, time_us

SHAPES = {"qkv": (6144, 4096), "o": (4096, 4096), "gate, up": (28672, 4096), "down": (4096, 14336)}
TOKENS, COPIES = (1, 16, 64, 4096), 8
GPT_OSS = Mlp(2880, 2880, limit=7.0, slope=1.702, up_offset=1.0, bias=True, interleaved=True)
EXPERTS, TOP_K = 32, 4
EXPERT_BYTES = 3 * GPT_OSS.hidden * GPT_OSS.inner * 17 // 32


def random_source(section: dict[str, Any] | None) -> ModelSource:
    device, config = torch.device("cuda"), {"quantization_config": section}
    return ModelSource(Path(), config, RandomWeights(device), ModelConfig(), device, torch.bfloat16)


def random_experts() -> PackedExperts:
    method = random_source({"quant_method": "mxfp4"}).quantization.of_experts("experts", GPT_OSS)
    experts = method.experts("experts", GPT_OSS, range(EXPERTS), EXPERTS, range(GPT_OSS.inner))
    assert isinstance(experts, PackedRoutedExperts)
    return experts.stacks


def random_routes(tokens: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Several steps' choices. One token's steps share no expert, so none is found in L2."""
    scores = torch.rand(tokens, EXPERTS, device="cuda")
    best = scores.argsort(1).int().split(TOP_K, 1)
    return [(each.contiguous(), scores[:, :TOP_K].contiguous()) for each in best[: COPIES if tokens <= 64 else 1]]


def time_linear_layers() -> None:
    print(f"{'µs at so many tokens':28}{''.join(f'{tokens:9}' for tokens in TOKENS)}")
    for name, section in FORMATS.items():
        for shape, (outputs, depth) in SHAPES.items():
            source, times = random_source(section), []
            layers = [Linear(source, depth, Part(f"copy{copy}", outputs)) for copy in range(COPIES)]
            values = read_dequantized(source, depth, Part("copy0", outputs))
            for tokens in TOKENS:
                x = torch.randn(tokens, depth, device="cuda", dtype=torch.bfloat16)
                checked_error(layers[0](x), x @ values.T, 0.04 if name in ("fp8", "fp8-block") else 6e-3)
                times.append(time_us(*(partial(layer, x) for layer in layers[: COPIES if tokens <= 64 else 1])))
            print(f"{name:18}{shape:10}{''.join(f'{each:9.1f}' for each in times)}", flush=True)


def time_experts() -> None:
    experts, bandwidth = random_experts(), read_bandwidth()
    for tokens in TOKENS:
        x, routes = torch.randn(tokens, GPT_OSS.hidden, device="cuda", dtype=torch.bfloat16), random_routes(tokens)
        checked_error(packed_moe(x, *routes[0], experts), packed_moe_torch(x, *routes[0], experts), 6e-3)
        taken = time_us(*(partial(packed_moe, x, *each, experts) for each in routes))
        visited = sum(len(chosen.unique()) for chosen, _ in routes) / len(routes)
        floor, operations = (
            visited * EXPERT_BYTES / bandwidth * 1e6,
            6 * tokens * TOP_K * GPT_OSS.hidden * GPT_OSS.inner,
        )
        rates = f"{taken / floor:.2f}× the floor of {floor:.1f}, {operations / taken / 1e6:.0f} TFLOP/s"
        print(f"MXFP4 experts, {tokens:4} tokens: {taken:7.1f} µs, {rates}", flush=True)


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, random weights")
    time_experts()
    time_linear_layers()


if __name__ == "__main__":
    main()
