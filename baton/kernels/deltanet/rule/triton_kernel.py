"""The Triton kernels and their launches."""

from typing import NamedTuple

import torch
from torch import Tensor

from baton.kernels import dependent_launch, hardware
from baton.kernels.deltanet.rule.chunked import scan_kernel, solve_kernel
from baton.kernels.deltanet.rule.operands import ChannelGates
from baton.kernels.deltanet.rule.recurrent import recurrent_kernel
from baton.kernels.deltanet.step import Heads, Step

_SCAN_SHARES = 4  # with the heads, enough programs to fill a GPU; each takes its sequences in turn


class Tiling(NamedTuple):
    columns: int  # of a head's state, for each program
    warps: int
    stages: int = 1


RECURRENT_TILING = Tiling(64, 4)


def scan_tiling(dtype: torch.dtype, device: torch.device, by_channel: bool = False) -> Tiling:
    if dtype == torch.float32:
        return Tiling(32, 8)
    stages = 2 if by_channel else 3  # KDA has a third tile of keys to hold in shared memory
    return Tiling(64, 4, stages if hardware.is_hopper(device) else 1)


def delta_rule_triton(
    mixed: Tensor,
    gates: Tensor | ChannelGates,
    heads: Heads,
    states: Tensor,
    step: Step,
    *,
    recurrent: Tiling = RECURRENT_TILING,
    scan: Tiling | None = None,
    solve_warps: int | None = None,
) -> Tensor:
    out = mixed.new_empty(len(step.positions), heads.value_count, heads.value_dim)
    table, options = (step.block_table, step.block_table.stride(0)), dependent_launch.options(mixed.device)
    by_channel = isinstance(gates, ChannelGates)
    if isinstance(gates, ChannelGates):
        gating = gates.strength_inputs, tuple(gates[1:4]), gates.floor, gates.strength_inputs.stride(0)
    else:
        gating = gates, (), None, gates.stride(0)
    if not step.is_decode:
        chunks, scan = step.chunks, scan or scan_tiling(mixed.dtype, mixed.device, by_channel)
        tile, count = max(16, chunks.positions), len(chunks.tiles.places) * heads.value_count
        shape = (*heads, step.max_drafts, chunks.positions, tile)
        matrices = mixed.new_empty(count, 2, tile, tile)
        decays = mixed.new_empty(count, heads.key_dim if by_channel else 2 * tile, dtype=torch.float32)
        solved = matrices, decays, mixed.new_empty(count, 3, tile, heads.key_dim) if by_channel else None
        warps = solve_warps or (8 if by_channel else 4)
        solve_kernel[(count,)](
            mixed, *gating, *solved, step.spans, chunks.tiles.places, *shape, num_warps=warps, **options
        )
        columns = min(scan.columns, heads.value_dim)
        scan_kernel[heads.value_count * heads.value_dim // columns, min(len(step.spans), _SCAN_SHARES)](
            mixed, *solved, states, out, step.spans, chunks.tiles.firsts, chunks.sequences, chunks.sequence_count,
            *table, *shape, step.block_tokens, columns, scan.stages, num_warps=scan.warps, **options,
        )  # fmt: skip
    columns = min(recurrent.columns, heads.value_dim)
    recurrent_kernel[(len(step.spans) * heads.value_count * heads.value_dim // columns + 1,)](
        mixed, *gating, states, out, step.spans, *table, *heads, step.max_drafts, step.block_tokens, columns,
        not step.is_decode, num_warps=recurrent.warps, enable_fp_fusion=False, **options,
    )  # fmt: skip
    return out
