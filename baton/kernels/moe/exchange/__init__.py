"""Packs all that the experts need of a token into one row, so that a single collective carries it to the other ranks.

A packed row is int32 words: the token's values, its experts, their weights, its scale if it is quantised, and padding
to 16 bytes.
"""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.moe.exchange.operands import RoutedTokens
from baton.kernels.moe.exchange.reference import pack_tokens_torch, unpack_tokens_torch
from baton.kernels.moe.exchange.triton_kernel import pack_tokens_triton, unpack_tokens_triton

__all__ = ["RoutedTokens", "pack_tokens", "unpack_tokens"]


def pack_tokens(tokens: RoutedTokens, rows: Tensor | None) -> Tensor:
    """[T, words]. A token whose entry of `rows` [T] is 0 is padding, and visits no expert."""
    return (pack_tokens_triton if dispatch.runs_triton(tokens.chosen) else pack_tokens_torch)(tokens, rows)


def unpack_tokens(packed: Tensor, like: RoutedTokens, held: range) -> RoutedTokens:
    """Experts are numbered within `held`, and any other is `len(held)`.

    The values of a token that visits none of them may be left unwritten.
    """
    return (unpack_tokens_triton if dispatch.runs_triton(packed) else unpack_tokens_torch)(packed, like, held)
