"""The Triton kernels and their launches."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import release_then_await
from baton.kernels.kv_cache.slot_lists import Pages
from baton.kernels.kv_cache.slot_lists.triton_kernel import look_up_slots
from baton.kernels.sizes import cdiv

_TILE_ELEMENTS = 4096


def pool_groups_triton(
    inputs: Tensor, gate_bias: Tensor, halves: int, pages: Pages, slots: Tensor, pending: Tensor
) -> Tensor:
    ratio, width = len(gate_bias), gate_bias.shape[1] // halves
    pooled = inputs.new_empty(len(inputs), width)
    columns = min(128, _TILE_ELEMENTS // (halves * ratio))
    _pool_groups_kernel[len(inputs), cdiv(width, columns)](
        *(inputs, gate_bias, pages.table, pages.table.stride(0), pages.sequences, pages.positions, slots),
        *(pending, pooled, width, ratio, halves, pages.block_rows, columns),
        **dependent_launch.options(inputs.device),
    )
    return pooled


@triton.jit(do_not_specialize=["table", "table_stride", "sequences", "positions", "slots"])
def _pool_groups_kernel(
    inputs: tl.tensor,
    gate_bias: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    pending: tl.tensor,
    pooled: tl.tensor,
    WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    HALVES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    GATES: tl.constexpr = HALVES * WIDTH
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = columns < WIDTH
    own = tl.arange(0, 2 * HALVES)[:, None] * WIDTH + columns
    release_then_await(USE_PDL)
    slot, position = tl.load(slots + token).to(tl.int64), tl.load(positions + token)
    tl.store(pending + slot * 2 * GATES + own, tl.load(inputs + token * 2 * GATES + own, inside), inside)
    if (position + 1) % RATIO == 0:
        terms = tl.arange(0, HALVES * RATIO)[:, None]
        back = HALVES * RATIO - 1 - terms
        sequence = tl.load(sequences + token)
        # Read this step's tokens from the inputs: their programs may not have saved them yet.
        in_step = (tl.load(sequences + token - back, back <= token, -1) == sequence) & (back <= position)
        saved = (back <= position) & ~in_step
        places = look_up_slots(table + sequence.to(tl.int64) * table_stride, position - back, saved, BLOCK_ROWS)
        channels = terms // RATIO * WIDTH + columns
        fresh = inputs + (token - back) * 2 * GATES + channels
        earlier = pending + places.to(tl.int64) * 2 * GATES + channels
        gates = tl.load(fresh + GATES, in_step & inside, 0.0) + tl.load(earlier + GATES, saved & inside, 0.0)
        values = tl.load(fresh, in_step & inside, 0.0) + tl.load(earlier, saved & inside, 0.0)
        gates += tl.load(gate_bias + terms % RATIO * GATES + channels, inside, 0.0)
        gates = tl.where(back <= position, gates, -float("inf"))
        shares = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
        row = tl.sum(shares * values, 0, keep_dims=True) / tl.sum(shares, 0, keep_dims=True)
        tl.store(pooled + token * WIDTH + columns, row, inside)
