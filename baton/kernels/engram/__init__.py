"""Engram: hash each token's last few ids, gather those rows of an FP8 table, and gate the result into the streams."""

import torch
from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.engram.operands import NgramHash
from baton.kernels.engram.reference import add_gated_value_torch, gather_rows_torch, hash_ngrams_torch
from baton.kernels.engram.triton_kernel import add_gated_value_triton, gather_rows_triton, hash_ngrams_triton

__all__ = ["NgramHash", "add_gated_value", "gather_rows", "hash_ngrams"]


def hash_ngrams(ids: Tensor, block_table: Tensor, rows: Tensor, positions: Tensor, constants: NgramHash) -> Tensor:
    """Table addresses, int64 [layers, T, columns], of the n-grams that end at each token.

    `ids` [blocks, block tokens] is paged, and already holds these tokens. An n-gram is padded from the point where it
    meets a negative id or the start of the sequence. Whatever `ids` holds, addresses lie in the table.
    """
    run = hash_ngrams_triton if dispatch.runs_triton(ids) else hash_ngrams_torch
    return run(ids, block_table, rows, positions, constants)


def gather_rows(table: Tensor, scales: Tensor, addresses: Tensor, dtype: torch.dtype) -> Tensor:
    """Dequantise the rows at addresses [T, columns] of an E4M3 table with E8M0 scale bytes, side by side."""
    return (gather_rows_triton if dispatch.runs_triton(addresses) else gather_rows_torch)(
        table, scales, addresses, dtype
    )


def add_gated_value(streams: Tensor, keys_value: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Add a value to each of streams [T, M, width], gated by how well the stream matches its key under gain [M, width].

    A row of `keys_value` is the M keys, then the value.
    """
    run = add_gated_value_triton if dispatch.runs_triton(streams) else add_gated_value_torch
    return run(streams, keys_value, gain, eps)
