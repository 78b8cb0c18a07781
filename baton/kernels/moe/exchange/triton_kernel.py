"""The Triton kernels and their launches."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.moe.exchange.operands import RoutedTokens
from baton.kernels.sizes import next_power_of_2


def pack_tokens_triton(tokens: RoutedTokens, rows: Tensor | None) -> Tensor:
    packed = tokens.new_packed()
    _launch(_pack_kernel, packed, tokens, rows)
    return packed


def unpack_tokens_triton(packed: Tensor, like: RoutedTokens, held: range) -> RoutedTokens:
    tokens = like.new_empty(len(packed))
    _launch(_unpack_kernel, packed, tokens, held.start, len(held))
    return tokens


def _launch(kernel: triton.JITFunction, packed: Tensor, tokens: RoutedTokens, *own_arguments: object) -> None:
    values, chosen, weights, *scales = tokens.as_words()
    sizes, early = (values.shape[1], chosen.shape[1]), dependent_launch.supported(packed.device)
    kernel[(len(packed),)](
        packed, values, chosen, weights, scales[0] if scales else None, *own_arguments,
        packed.shape[1], *sizes, *map(next_power_of_2, sizes), early, launch_pdl=early,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _pack_kernel(
    packed: tl.tensor,
    values: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    PITCH: tl.constexpr,
    WORDS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token, words, visits = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_W), tl.arange(0, BLOCK_K)
    packed += token * PITCH
    pairs, inside = token * TOP_K + visits, visits < TOP_K
    await_inputs(USE_PDL)
    experts = tl.load(chosen + pairs, inside)
    if rows is not None:
        experts = tl.where(tl.load(rows + token) == 0, -1, experts)
    tl.store(packed + words, tl.load(values + token * WORDS + words, words < WORDS), words < WORDS)
    tl.store(packed + WORDS + visits, experts, inside)
    tl.store(packed + WORDS + TOP_K + visits, tl.load(weights + pairs, inside), inside)
    if scales is not None:
        tl.store(packed + WORDS + 2 * TOP_K, tl.load(scales + token))


@triton.jit
def _unpack_kernel(
    packed: tl.tensor,
    values: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    first_held: tl.tensor,
    held: tl.tensor,
    PITCH: tl.constexpr,
    WORDS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token, words, visits = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_W), tl.arange(0, BLOCK_K)
    packed += token * PITCH
    pairs, inside = token * TOP_K + visits, visits < TOP_K
    await_inputs(USE_PDL)
    experts = tl.load(packed + WORDS + visits, inside, -1) - first_held
    served = (experts >= 0) & (experts < held)
    tl.store(chosen + pairs, tl.where(served, experts, held), inside)
    tl.store(weights + pairs, tl.load(packed + WORDS + TOP_K + visits, inside), inside)
    if scales is not None:
        tl.store(scales + token, tl.load(packed + WORDS + 2 * TOP_K))
    if tl.max(served.to(tl.int32)) > 0:
        tl.store(values + token * WORDS + words, tl.load(packed + words, words < WORDS), words < WORDS)
