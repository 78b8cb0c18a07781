"""An order of a SwiGLU's gate and up rows in which one thread of a product computes both halves of each channel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

RUN = tl.constexpr(8)  # a thread holds rows r and r + 8 of a product


def pair_rows(gate: Tensor, up: Tensor) -> Tensor:
    """Alternate runs of gate rows and up rows."""
    return torch.stack([half.unflatten(0, (-1, RUN.value)) for half in (gate, up)], 1).flatten(0, 2)


@triton.jit
def gated_silu_of_pairs(total: tl.tensor) -> tl.tensor:
    """[paired rows, tokens] -> [channels, tokens]."""
    ROWS: tl.constexpr = total.shape[0]
    TOKENS: tl.constexpr = total.shape[1]
    gate, up = total.reshape(ROWS // (2 * RUN), 2, RUN, TOKENS).permute(0, 2, 3, 1).split()
    return (gate / (1 + tl.exp(-gate)) * up).reshape(ROWS // 2, TOKENS)
