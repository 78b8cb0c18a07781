"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor

from baton.kernels.moe.exchange.operands import RoutedTokens
from baton.kernels.moe.held_ids import held_ids_torch


def pack_tokens_torch(tokens: RoutedTokens, rows: Tensor | None) -> Tensor:
    if rows is not None:
        tokens = tokens._replace(chosen=tokens.chosen.masked_fill(rows[:, None] == 0, -1))
    packed, words = tokens.new_packed(), torch.cat(tokens.as_words(), 1)
    packed[:, : words.shape[1]] = words
    return packed


def unpack_tokens_torch(packed: Tensor, like: RoutedTokens, held: range) -> RoutedTokens:
    tokens, first = like.new_empty(len(packed)), 0
    for part in tokens.as_words():
        part.copy_(packed[:, first : first + part.shape[1]])
        first += part.shape[1]
    return tokens._replace(chosen=held_ids_torch(tokens.chosen, held))
