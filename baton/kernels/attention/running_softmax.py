"""What the Triton attention kernels over cached rows share: tiling, a softmax in base 2, and the merging of splits."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.kv_cache.slot_lists.triton_kernel import look_up_slots
from baton.kernels.kv_cache.tail_rotation import rotate_tail
from baton.kernels.sizes import next_power_of_2

LOG2_E = tl.constexpr(math.log2(math.e))
MAX_SPLITS = 16
_PROGRAMS = 132  # one for each multiprocessor of a Hopper GPU


def tile_shape(queries: Tensor) -> tuple[int, int, int]:
    """A program's heads, its rows at each step, and its warps."""
    _, heads, width = queries.shape
    wide = queries.dtype == torch.float32
    tile_heads = 16 if wide else min(64, max(16, next_power_of_2(heads)))
    return tile_heads, 32 if wide else 64, 8 if tile_heads * width >= 16384 else 4


def most_splits(programs: int, asked: int | None) -> int:
    return min(MAX_SPLITS, asked or max(1, _PROGRAMS // max(1, programs)))


def split_buffers(outputs: Tensor, splits: int) -> tuple[Tensor, Tensor | None]:
    """Where each split leaves its output, and the logarithm of its softmax's sum."""
    if splits == 1:
        return outputs, None
    tokens, heads, width = outputs.shape
    return outputs.new_empty(tokens, splits, heads, width), outputs.new_empty(
        tokens, splits, heads, dtype=torch.float32
    )


def merge_splits(parts: Tensor, log_sums: Tensor, rotary: Tensor | None, positions: Tensor, outputs: Tensor) -> None:
    """With a rotary table, the inverse RoPE is also applied to the outputs."""
    tokens, splits, heads, width = parts.shape
    rotated = 0 if rotary is None else rotary.shape[1]
    overlaps = dependent_launch.supported(parts.device)
    _merge_kernel[(tokens, heads)](
        *(parts, log_sums, rotary, positions, outputs, splits, heads, width, rotated, MAX_SPLITS, overlaps),
        num_warps=2,
        launch_pdl=overlaps,
    )


@triton.jit
def paged_slots(blocks: tl.tensor, entries: tl.tensor, count: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """The slots of one sequence's rows, given `Paged.layout`; -1 for those that a token does not see."""
    return look_up_slots(blocks, (entries + 1) * LAYOUT[2] - 1, (entries >= LAYOUT[3]) & (entries < count), LAYOUT[0])


@triton.jit
def absorb(state: tl.tuple, logits: tl.tensor, rows: tl.tensor, slots: tl.tensor) -> tuple[tl.tensor, ...]:
    """One step of the running softmax."""
    peak, total, output = state
    logits = tl.where(slots >= 0, logits, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    decay, weights = tl.exp2(peak - new_peak), tl.exp2(logits - new_peak[:, None])
    output = tl.dot(weights.to(rows.dtype), rows, output * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 1), output


@triton.jit(do_not_specialize=["positions", "splits"])
def _merge_kernel(
    parts: tl.tensor,
    log_sums: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    outputs: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    await_inputs(USE_PDL)
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lanes, columns = tl.arange(0, MAX_SPLITS)[:, None], tl.arange(0, WIDTH)[None, :]
    rows = (token * splits + lanes) * HEADS + head
    position = tl.load(positions + token)
    log_sum = tl.load(log_sums + rows, lanes < splits, -float("inf"))
    part = tl.load(parts + rows * WIDTH + columns, lanes < splits, 0.0).to(tl.float32)
    weights = tl.exp2(log_sum - tl.max(log_sum))
    merged = tl.sum(part * weights, 0, keep_dims=True) / tl.sum(weights)
    outputs = outputs + (token * HEADS + head) * WIDTH + columns
    tl.store(outputs, merged if rotary is None else rotate_tail(merged, rotary, position, ROTATED, True))
