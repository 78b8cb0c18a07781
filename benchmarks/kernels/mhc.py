"""Times mHC for one whole sublayer at released width: python -m benchmarks.kernels.mhc"""

from functools import partial

import torch

from baton.kernels.mhc import MhcWeights, Streams, split_projection
from baton.kernels.mhc.reference import STREAMS, enter_sublayer_torch
from baton.kernels.mhc.triton_kernel import GATES, enter_sublayer_triton
from benchmarks.kernels.timing import time_us

WIDTH = 5120
TOKENS = (1, 16, 64, 256, 4096)


def random_case(tokens: int) -> tuple[Streams, MhcWeights]:
    normal = partial(torch.randn, device="cuda")
    gates = torch.rand(tokens, GATES, device="cuda")
    streams = Streams(normal(tokens, STREAMS, WIDTH).bfloat16(), gates, normal(tokens, WIDTH).bfloat16())
    projection = split_projection(normal(GATES, STREAMS * WIDTH) * (STREAMS * WIDTH) ** -0.5, torch.bfloat16)
    return streams, MhcWeights(projection, normal(GATES), normal(3), normal(WIDTH).bfloat16(), 1e-20, 1e-6, 20)


def check_against_reference(streams: Streams, weights: MhcWeights) -> None:
    (x, _), entered = enter_sublayer_triton(streams, weights)
    (expected_x, _), expected = enter_sublayer_torch(streams, weights)
    torch.testing.assert_close(entered.values, expected.values)
    # A stream value that rounds the other way moves what is computed from it.
    torch.testing.assert_close(entered.gates, expected.gates, atol=1e-3, rtol=0)
    torch.testing.assert_close(x, expected_x, atol=0.1, rtol=0.02)


def main() -> None:
    torch.manual_seed(0)
    print(f"mHC, mix + read + norm + gates, bfloat16, on {torch.cuda.get_device_name()}")
    for tokens in TOKENS:
        cases = [random_case(tokens) for _ in range(8 if tokens <= 256 else 1)]
        check_against_reference(*cases[0])
        microseconds = time_us(*(partial(enter_sublayer_triton, *case) for case in cases))
        print(f"{tokens:>5} tokens {microseconds:8.1f} us")


if __name__ == "__main__":
    main()
