"""Times V4.1's MoE at released widths: python -m benchmarks.kernels.moe

"Experts" covers quantising the input, sorting, both routed products, and the SwiGLU and quantising between them.
"Layer" adds routing, the shared expert and the sum.
"""

from collections.abc import Callable
from functools import partial

import torch

from baton.kernels.gemm.activations import quantise
from baton.kernels.moe.fp4 import fp4_moe
from baton.kernels.moe.fp4.reference import fp4_moe_torch
from baton.models.layers.moe import MoE, SharedExpert
from baton.models.layers.routers import load_v4_router
from baton.models.quantization.deepseek import FoldedFp4Experts
from baton.models.quantization.method import Mlp
from benchmarks.kernels.linear import checked_error, random_source
from benchmarks.kernels.timing import time_us

HIDDEN, INTERMEDIATE, TOP_K = 5120, 2304, 6
EXPERT_WEIGHTS = 3 * HIDDEN * INTERMEDIATE
TOKENS = (1, 16, 64, 256, 384, 4096, 8192)


def random_moe(experts: int) -> MoE:
    source, expert = random_source(), Mlp(HIDDEN, INTERMEDIATE, ("w1", "w3", "w2"), 10)
    router = load_v4_router(source, "ffn", hidden=HIDDEN, experts=experts, top_k=TOP_K, scaling=1.5, normalise=True)
    return MoE(source, "ffn", router, expert, SharedExpert("shared_experts", INTERMEDIATE))


def report(moe: MoE, tokens: int) -> None:
    inputs = torch.randn(8 if tokens <= 16 else 1, tokens, HIDDEN, device="cuda", dtype=torch.bfloat16)
    routed = [(x, *moe.route(x)[:2]) for x in inputs]
    assert isinstance(moe.experts, FoldedFp4Experts)
    stacks = moe.experts.stacks

    def run(x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor, product: Callable = fp4_moe) -> torch.Tensor:
        return product(quantise(x), chosen, weights, stacks)

    error = checked_error(run(*routed[0]), run(*routed[0], fp4_moe_torch), 0.03)
    experts = time_us(*(partial(run, *arguments) for arguments in routed))
    layer = time_us(*(partial(moe, x) for x in inputs))
    visited = sum(len(chosen.unique()) for _, chosen, _ in routed) / len(routed)
    moved, operations = visited * EXPERT_WEIGHTS * 17 / 32, 2 * tokens * TOP_K * EXPERT_WEIGHTS
    rates = f"{moved / experts / 1e6:14.2f}{operations / experts / 1e6:9.0f}"
    print(f"{moe.router.experts:7}{tokens:8}{experts:12.1f}{rates}{layer:10.1f}{error:9.1e}")


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, random weights")
    print(f"{'experts':7}{'tokens':>8}{'experts µs':>12}{'weights TB/s':>14}{'TFLOP/s':>9}{'layer µs':>10}{'error':>9}")
    for experts in (24, 384):
        moe = random_moe(experts)
        for tokens in TOKENS:
            report(moe, tokens)


if __name__ == "__main__":
    main()
