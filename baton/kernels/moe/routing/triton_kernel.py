"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch, hardware
from baton.kernels.dependent_launch import await_inputs, release_then_await
from baton.kernels.hardware import COMPILED
from baton.kernels.moe.best_experts import best_experts
from baton.kernels.moe.held_ids import bounds, held_ids
from baton.kernels.moe.routing.operands import Gate
from baton.kernels.sizes import cdiv, next_power_of_2

# Logits are summed in spans of this many columns, which are then added in order: by the second kernel if tokens are
# few, since the GPU would be idle otherwise, and in registers if they are many. The bits are the same.
_SPAN = tl.constexpr(512)


def route_triton(
    x: Tensor, gate: Gate, in_image: Tensor | None = None, ids: Tensor | None = None, held: range | None = None
) -> tuple[Tensor, Tensor]:
    tokens, (experts, depth), early = len(x), gate.weight.shape, dependent_launch.supported(x.device)
    chosen = x.new_empty(tokens, gate.top_k, dtype=torch.int32)
    weights = x.new_empty(tokens, gate.top_k, dtype=torch.float32)
    if not tokens:
        return chosen, weights
    x = x if x.stride(1) == 1 else x.contiguous()
    few, spans = tokens <= 512, cdiv(depth, _SPAN.value)
    block_t, block_e, splits = (16, 32, spans) if few else (64, min(128, max(32, next_power_of_2(experts))), 1)
    block_k = 32 if x.dtype == torch.float32 else 128
    stages = hardware.stages_that_fit(x.device, 4, (block_t + block_e) * block_k * x.itemsize)
    logits = x.new_empty(tokens, splits, experts, dtype=torch.float32)
    _logits_kernel[cdiv(tokens, block_t) * cdiv(experts, block_e), splits](
        x, gate.weight, logits, tokens, x.stride(0), experts, depth, spans // splits, block_t, block_e, block_k, early,
        num_stages=stages, launch_pdl=early,
    )  # fmt: skip
    _choose_kernel[(tokens,)](
        logits, gate.bias, gate.image_bias, in_image, gate.table, None if gate.table is None else ids, chosen, weights,
        float(gate.scaling), experts, splits, gate.top_k, gate.normalise, gate.sigmoid, gate.groups,
        gate.kept_groups, next_power_of_2(experts), next_power_of_2(gate.top_k), bounds(held), early,
        num_warps=1, launch_pdl=early, enable_fp_fusion=False,
    )  # fmt: skip
    return chosen, weights


def combine_triton(routed: Tensor, shared: Tensor | None, chosen: Tensor | None = None, experts: int = 0) -> Tensor:
    tokens, top_k, width = routed.shape
    out, early = routed.new_empty(tokens, width), dependent_launch.supported(routed.device)
    if tokens:
        _combine_kernel[tokens, cdiv(width, 1024)](
            routed.contiguous(), None if shared is None else shared.contiguous(), chosen, out,
            experts, top_k, width, 1024, early, launch_pdl=early,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["token_count"])
def _logits_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    logits: tl.tensor,
    token_count: tl.tensor,
    x_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPANS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    expert_tiles: tl.constexpr = (EXPERTS + BLOCK_E - 1) // BLOCK_E
    tokens = (tl.program_id(0) // expert_tiles).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    experts = tl.program_id(0) % expert_tiles * BLOCK_E + tl.arange(0, BLOCK_E)[None, :]
    split = tl.program_id(1)
    await_inputs(USE_PDL)
    total, span = tl.zeros((BLOCK_T, BLOCK_E), tl.float32), tl.zeros((BLOCK_T, BLOCK_E), tl.float32)
    for start in range(0, SPANS * _SPAN, BLOCK_K):
        columns = split * _SPAN + start + tl.arange(0, BLOCK_K)
        left = tl.load(x + tokens * x_stride + columns[None, :], (tokens < token_count) & (columns < DEPTH)[None, :], 0)
        right = tl.load(
            weight + experts * DEPTH + columns[:, None], (experts < EXPERTS) & (columns < DEPTH)[:, None], 0
        )
        if not COMPILED:  # the interpreter multiplies bfloat16 wrongly
            left, right = left.to(tl.float32), right.to(tl.float32)
        span = tl.dot(left, right, span, "ieee")
        if (start + BLOCK_K) % _SPAN.value == 0:
            total, span = total + span, tl.zeros_like(span)
    logits += (tokens * tl.num_programs(1) + split) * EXPERTS + experts
    tl.store(logits, total, (tokens < token_count) & (experts < EXPERTS))


@triton.jit
def _softplus(z: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(z))
    # log(1 + small) loses its digits as small vanishes, where the series needs few terms.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small * (1 / 5 - small / 6)))))
    return tl.maximum(z, 0) + tl.where(small < 0.0625, series, tl.log(1 + small))


@triton.jit
def _within_best_groups(keys: tl.tensor, owners: tl.tensor, GROUPS: tl.constexpr, KEPT: tl.constexpr) -> tl.tensor:
    """`keys`, with minus infinity outside the KEPT best of a power of two of groups. `owners` gives their groups."""
    groups = tl.arange(0, GROUPS)
    members = groups[:, None] == owners[None, :]
    grouped = tl.where(members, keys[None, :], -float("inf"))
    best, leader = tl.max(grouped, 1, return_indices=True)
    second = tl.max(tl.where(tl.arange(0, keys.shape[0])[None, :] == leader[:, None], -float("inf"), grouped), 1)
    own, other = (best + second)[:, None], (best + second)[None, :]
    ahead = (other > own) | ((other == own) & (groups[None, :] < groups[:, None]))
    return tl.max(tl.where((tl.sum(ahead.to(tl.int32), 1) < KEPT)[:, None], grouped, -float("inf")), 0)


@triton.jit(do_not_specialize=["ids"])
def _choose_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    image_bias: tl.tensor,
    in_image: tl.tensor,
    table: tl.tensor,
    ids: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    scaling: tl.tensor,
    EXPERTS: tl.constexpr,
    SPLITS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_R: tl.constexpr,
    HELD: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token, experts, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_R)
    real = experts < EXPERTS
    biases = tl.load(bias + experts, real, 0)
    release_then_await(USE_PDL)
    if in_image is not None and image_bias is not None:
        biases = tl.where(tl.load(in_image + token), tl.load(image_bias + experts, real, 0), biases)
    total = tl.zeros((BLOCK_E,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(logits + (token * SPLITS + split) * EXPERTS + experts, real, 0)
    scores = tl.sigmoid(total) if SIGMOID else tl.sqrt_rn(_softplus(total))
    # Padding tokens may hold NaN, and must still name real, distinct experts.
    keys = tl.where(real, tl.where(scores == scores, tl.maximum(scores + biases, -3e38), 0), -float("inf"))
    if GROUPS > 1:
        keys = _within_best_groups(keys, experts // (EXPERTS // GROUPS), GROUPS, KEPT_GROUPS)
    picks = best_experts(keys, TOP_K, BLOCK_R)
    if table is not None:
        named = tl.load(table + tl.load(ids + token) * TOP_K + ranks, ranks < TOP_K, 0)
        picks = named if in_image is None else tl.where(tl.load(in_image + token), picks, named)
    picked = tl.where(ranks < TOP_K, tl.gather(scores, picks, 0), 0)
    if NORMALISE:
        picked /= tl.sum(picked) + 1e-20
    tl.store(chosen + token * TOP_K + ranks, held_ids(picks, HELD), ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, picked * scaling, ranks < TOP_K)


@triton.jit
def _combine_kernel(
    routed: tl.tensor,
    shared: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    release_then_await(USE_PDL)
    if shared is None:
        total = tl.zeros((BLOCK,), tl.float32)
    else:
        total = tl.load(shared + token * WIDTH + columns, inside).to(tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        served = inside if chosen is None else inside & (tl.load(chosen + pair) < EXPERTS)
        total += tl.load(routed + pair * WIDTH + columns, served, 0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, inside)
