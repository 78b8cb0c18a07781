"""Gumbel-max sampling whose noise depends on (seed, position, token id) alone, with penalties and truncation.

A token's score is logit / max(T, 1) + noise * min(T, 1). That orders tokens as logit / T + noise does, but cannot
overflow, and is the logit itself at T = 0.
"""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.sampling.reference import draw_torch, sample_torch
from baton.kernels.sampling.tables import SamplingTables
from baton.kernels.sampling.triton_kernel import draw_triton, sample_triton

__all__ = ["SamplingTables", "draw", "sample"]


def draw(logits: Tensor, outputs: Tensor, tables: SamplingTables, masks: Tensor, newest: Tensor) -> Tensor:
    """Draws the next token for each row of float32 `logits` [O, V], and accepts the drafts that match.

    `outputs` is int32 [O, >= 4], with unit column stride: the input token that gave those logits, its position, its
    row in `tables` (0 for padding) and its draft depth. A sequence's outputs are consecutive, from its certain token
    at depth 0 to at most depth 7. `masks` is int32 [>= O, ceil(V / 32)], a bit for each token that the grammar allows,
    and is read only for rows with a grammar.

    The order is: repetition penalty; bias, presence and frequency penalties; minimum length; grammar; top-k; top-p;
    min-p. An output is kept if each draft up to it equals the token drawn just before. Kept tokens are counted in
    `tables`, and each sequence's last goes with its position to `newest`, contiguous int32 [rows + 1, 2].

    Returns int32 [O, 2]: the token, always a valid id, and 1 if it is kept. Padding gets zeros.

    On a GPU the launches depend on the shapes alone, so a CUDA graph serves every mix of options. The scratch memory
    is 1.13 times the size of `logits`.
    """
    return (draw_triton if dispatch.runs_triton(logits) else draw_torch)(logits, outputs, tables, masks, newest)


def sample(logits: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """One int32 token for each row of float32 `logits` [N, V]. The lowest id wins a tie, and NaN counts as -inf."""
    return (sample_triton if dispatch.runs_triton(logits) else sample_torch)(logits, temperature, seeds, positions)
