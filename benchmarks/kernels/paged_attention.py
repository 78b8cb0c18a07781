"""Times paged grouped-query attention in bfloat16, after checking it against the torch reference.

python -m benchmarks.kernels.paged_attention [--sweep]
"""

import argparse
import functools
import itertools
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from baton.kernels.attention.paged import PagedSequences
from baton.kernels.attention.paged.launch import Tiling, paged_attention_triton
from baton.kernels.attention.paged.reference import paged_attention_torch
from benchmarks.kernels.timing import time_us

CONTEXT = 4096
BLOCK_TOKENS = 16
CACHED_SEQUENCES = 256
SHAPES = [(32, 8, 128), (16, 2, 256), (32, 8, 64)]  # heads, KV heads, head_dim
STEPS = [(1, 1), (16, 1), (64, 1), (256, 1), (1, CONTEXT)]  # sequences, queries in each
DECODE_SWEEP = [{"splits": splits} for splits in (1, 2, 8, 16, 64)] + [
    {"decode": Tiling(16, keys, warps, stages)}
    for keys, warps, stages in [(32, 2, 5), (32, 4, 5), (32, 4, 7), (64, 4, 3), (64, 4, 5), (64, 4, 7), (128, 4, 5)]
]
PREFILL_SWEEP = [
    {"prefill": Tiling(rows, keys, rows // 16, stages)}
    for rows, keys, stages in itertools.product((64, 128), (32, 64, 128), (3, 5))
]


def scattered_steps(sequences: int, queries: int) -> list[PagedSequences]:
    """Steps that share no blocks, so that none finds its keys in L2."""
    ints: dict[str, Any] = {"dtype": torch.int32, "device": "cuda"}
    tables = torch.randperm(CACHED_SEQUENCES * CONTEXT // BLOCK_TOKENS, **ints)
    rows = torch.arange(sequences, **ints).repeat_interleave(queries)
    positions = torch.arange(CONTEXT - queries, CONTEXT, **ints).repeat(sequences)
    starts = torch.arange(sequences + 1, **ints) * queries
    tables = tables.view(-1, sequences, CONTEXT // BLOCK_TOKENS)[: 16 if queries == 1 else 1]
    return [PagedSequences(table, rows, positions, starts, queries) for table in tables]


def measure(cache: torch.Tensor, heads: int, sequences: int, queries: int, variants: list[dict[str, Any]]) -> None:
    kv_heads, head_dim = cache.shape[3:]
    steps = scattered_steps(sequences, queries)
    q = torch.randn(sequences * queries, heads, head_dim, dtype=cache.dtype, device="cuda")
    expected = paged_attention_torch(q, *cache, steps[0]).float()
    cache_bytes = 2 * sequences * CONTEXT * kv_heads * head_dim * cache.itemsize
    operations = 4 * sequences * heads * head_dim * (queries * CONTEXT - queries * (queries - 1) // 2)
    label = f"decode, batch {sequences}" if queries == 1 else f"prefill, {queries} tokens"
    for options in variants:
        calls = [functools.partial(paged_attention_triton, q, *cache, step, **options) for step in steps]
        try:
            error = (calls[0]().float() - expected).norm() / expected.norm()
        except OutOfResources:
            print(f"{options} does not fit this GPU")
            continue
        if not error < 1e-2:
            raise SystemExit(f"{label} {options}: relative error {error:.1e} against the reference")
        micros = time_us(*calls)
        rates = f"{cache_bytes / micros / 1e6:5.2f} TB/s {operations / micros / 1e6:4.0f} TFLOP/s"
        print(
            f"{heads}/{kv_heads} x {head_dim:<4}{label:<21}{micros:7.1f} us {rates}  error {error:.0e}", options or ""
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true", help="also time other tilings and split counts")
    sweep = parser.parse_args().sweep
    print(f"{torch.cuda.get_device_name()}, context {CONTEXT}, blocks of {BLOCK_TOKENS}, random inputs")
    for heads, kv_heads, head_dim in SHAPES:
        shape = (2, CACHED_SEQUENCES * CONTEXT // BLOCK_TOKENS, BLOCK_TOKENS, kv_heads, head_dim)
        cache = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        for sequences, queries in STEPS:
            others = DECODE_SWEEP if queries == 1 else PREFILL_SWEEP
            measure(cache, heads, sequences, queries, [{}, *others] if sweep else [{}])


if __name__ == "__main__":
    main()
