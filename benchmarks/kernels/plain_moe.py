"""Times unquantised experts at Qwen3-30B-A3B's widths: python -m benchmarks.kernels.plain_moe [--sweep]

The time covers sorting, both products and the SwiGLU between them, under uniform routing.
"""

import argparse
from functools import partial

import torch

from baton.kernels.moe.plain import Experts
from baton.kernels.moe.plain.hopper import Tiling
from baton.kernels.moe.plain.reference import plain_moe_torch
from baton.kernels.moe.plain.triton_kernel import plain_moe_triton
from benchmarks.kernels.linear import checked_error
from benchmarks.kernels.timing import time_us

EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768
EXPERT_WEIGHTS = 3 * HIDDEN * INNER
TOKENS = (1, 8, 64, 256, 512, 1024, 2048, 8192)
TILINGS = [  # of the Hopper kernel
    *(Tiling(16, rows, 2, stages, programs) for rows, stages in ((64, 5), (128, 3)) for programs in (1, 2)),
    *(Tiling(pairs, 128, 2, 4) for pairs in (32, 64)),
    Tiling(64, 256, 1, 5),
    Tiling(128, 256, 1, 4),
]


def random_experts() -> Experts:
    shapes = (2 * INNER, HIDDEN), (HIDDEN, INNER)
    return Experts(
        *(torch.randn(EXPERTS, *each, device="cuda", dtype=torch.bfloat16) * each[1] ** -0.5 for each in shapes)
    )


def report(experts: Experts, tokens: int, sweep: bool) -> None:
    calls = []
    for _ in range(8 if tokens == 1 else 1):
        weights, chosen = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K)
        calls.append((torch.randn(tokens, HIDDEN, device="cuda", dtype=torch.bfloat16), chosen.int(), weights, experts))
    error = checked_error(plain_moe_triton(*calls[0]), plain_moe_torch(*calls[0]), 0.03)

    def time_with(tiling: Tiling | None) -> float:
        return time_us(*(partial(plain_moe_triton, *each, tiling=tiling) for each in calls), replays=7)

    time = time_with(None)
    moved, operations = len(calls[0][1].unique()) * EXPERT_WEIGHTS * 2, 2 * tokens * TOP_K * EXPERT_WEIGHTS
    print(f"{tokens:6}{time:9.1f}{moved / time / 1e6:14.2f}{operations / time / 1e6:9.0f}{error:9.1e}", flush=True)
    if sweep:
        best = sorted((time_with(each), tuple(each)) for each in TILINGS)[:4]
        print(" " * 6, "; ".join(f"{tiling} {time:.1f}" for time, tiling in best), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true", help="also show the best of other tilings")
    sweep, experts = parser.parse_args().sweep, random_experts()
    print(f"{torch.cuda.get_device_name()}, random weights")
    print(f"{'tokens':6}{'µs':>9}{'weights TB/s':>14}{'TFLOP/s':>9}{'error':>9}")
    for tokens in TOKENS:
        report(experts, tokens, sweep)


if __name__ == "__main__":
    main()
