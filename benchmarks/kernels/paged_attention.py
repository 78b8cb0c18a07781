"""Times paged grouped-query attention in bfloat16, after checking it against the torch reference.

python -m benchmarks.kernels.paged_attention
"""

import functools
from typing import Any

import torch

from baton.kernels.attention.paged import PagedSequences
from baton.kernels.attention.paged.launch import paged_attention_triton
from baton.kernels.attention.paged.reference import paged_attention_torch
from benchmarks.kernels.timing import time_us

CONTEXT = 4096
BLOCK_TOKENS = 16
CACHED_SEQUENCES = 256
SHAPES = [(32, 8, 128), (16, 2, 256), (32, 8, 64)]  # heads, KV heads, head_dim
STEPS = [(1, 1), (16, 1), (64, 1), (256, 1), (1, CONTEXT)]  # sequences, queries in each


def scattered_steps(sequences: int, queries: int) -> list[PagedSequences]:
    """Steps that share no blocks, so that none finds its keys in L2."""
    ints: dict[str, Any] = {"dtype": torch.int32, "device": "cuda"}
    tables = torch.randperm(CACHED_SEQUENCES * CONTEXT // BLOCK_TOKENS, **ints)
    rows = torch.arange(sequences, **ints).repeat_interleave(queries)
    positions = torch.arange(CONTEXT - queries, CONTEXT, **ints).repeat(sequences)
    starts = torch.arange(sequences + 1, **ints) * queries
    tables = tables.view(-1, sequences, CONTEXT // BLOCK_TOKENS)[: 16 if queries == 1 else 1]
    return [PagedSequences(table, rows, positions, starts, queries) for table in tables]


def measure(cache: torch.Tensor, heads: int, sequences: int, queries: int) -> None:
    kv_heads, head_dim = cache.shape[3:]
    steps = scattered_steps(sequences, queries)
    q = torch.randn(sequences * queries, heads, head_dim, dtype=cache.dtype, device="cuda")
    expected = paged_attention_torch(q, *cache, steps[0]).float()
    cache_bytes = 2 * sequences * CONTEXT * kv_heads * head_dim * cache.itemsize
    operations = 4 * sequences * heads * head_dim * (queries * CONTEXT - queries * (queries - 1) // 2)
    label = f"decode, batch {sequences}" if queries == 1 else f"prefill, {queries} tokens"
    calls = [functools.partial(paged_attention_triton, q, *cache, step) for step in steps]
    error = (calls[0]().float() - expected).norm() / expected.norm()
    if not error < 1e-2:
        raise SystemExit(f"{label}: relative error {error:.1e} against the reference")
    micros = time_us(*calls)
    rates = f"{cache_bytes / micros / 1e6:5.2f} TB/s {operations / micros / 1e6:4.0f} TFLOP/s"
    print(f"{heads}/{kv_heads} x {head_dim:<4}{label:<21}{micros:7.1f} us {rates}  error {error:.0e}")


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, context {CONTEXT}, blocks of {BLOCK_TOKENS}, random inputs")
    for heads, kv_heads, head_dim in SHAPES:
        shape = (2, CACHED_SEQUENCES * CONTEXT // BLOCK_TOKENS, BLOCK_TOKENS, kv_heads, head_dim)
        cache = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        for sequences, queries in STEPS:
            measure(cache, heads, sequences, queries)


if __name__ == "__main__":
    main()
