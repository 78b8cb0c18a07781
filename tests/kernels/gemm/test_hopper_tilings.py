"""Which variants of the Hopper product are launched. No kernel runs."""

from unittest.mock import patch

import torch

from baton.kernels.gemm import hopper


def test_the_powers_of_two_warm_up_every_tiling_and_later_products_launch_once():
    weights = torch.empty(1792, 2560, dtype=torch.bfloat16)

    def launched(tokens):
        with patch.object(hopper, "_launch") as launch:
            hopper.multiply(weights.new_empty(tokens, 1, 2560), weights, weights.new_empty(tokens, 1792))
        return [call.args[-1] for call in launch.call_args_list]

    with patch.object(hopper, "_warm", set()), patch.object(hopper.hardware, "multiprocessors", lambda device: 132):
        warmed = {tile for power in range(14) for tile in launched(1 << power)}
        for tokens in range(1, 8192, 31):
            (tile,) = launched(tokens)
            assert tile in warmed, tokens
