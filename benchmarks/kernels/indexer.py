"""Times index logits and top-k at released sizes, over 128-wide keys.

    python -m benchmarks.kernels.indexer [v4.1] [v4] [v3.2]

Decode cases size their buffers for a million keys, as a CUDA graph must. Data is random, and each case is checked
against the torch references first.
"""

import sys
from functools import partial

import torch

from baton.kernels.indexer.block_scores import block_scores
from baton.kernels.indexer.block_scores.reference import block_scores_torch
from baton.kernels.indexer.logits import index_logits, pool_logits
from baton.kernels.indexer.logits.reference import index_logits_torch, pool_logits_torch
from baton.kernels.indexer.top_k import Scores, top_k
from baton.kernels.indexer.top_k.reference import top_k_torch
from baton.kernels.kv_cache.row_formats import FP4_E8M0, FP4_HADAMARD, FP8_HADAMARD, Rows, dequantise, quantise
from baton.kernels.kv_cache.slot_lists import Pages
from benchmarks.kernels.timing import time_us

MODELS = {
    "v4.1": (FP4_E8M0, 32, 512),
    "v4": (FP4_HADAMARD, 64, 512),
    "v3.2": (FP8_HADAMARD, 64, 2048),
}  # keys, heads, k
WIDTH, BLOCK_ROWS, POOL_BLOCKS, POOL_BLOCK = 128, 64, 2048, 8
CACHED_KEYS = 1 << 23
LONGEST = 1 << 20
CHECKED = slice(-4, None)


def last_rows(scores: Scores) -> Scores:
    return Scores(scores.values[CHECKED], scores.lengths[CHECKED])


def check(name: str, scores: Scores, expected: Scores, selected: int, tolerance: float) -> None:
    """The last rows of `scores`, and of a selection from all of them."""
    close = torch.allclose(last_rows(scores).masked(), expected.masked(), atol=tolerance, rtol=0)
    if not close or not torch.equal(top_k(scores, selected)[CHECKED], top_k_torch(last_rows(scores), selected)):
        raise SystemExit(f"{name}: the kernels differ from their references")


def measure(model: str, keys: Rows, sequences: int, run: int, length: int) -> None:
    """The last `run` tokens of each of several sequences of `length`."""
    row_format, heads, selected = MODELS[model]
    name = f"{model} {'decode' if run == 1 else 'prefill'}, {sequences} x {run} tokens, {length} keys"
    tokens, blocks = sequences * run, length // BLOCK_ROWS
    copies = min(8, CACHED_KEYS // (sequences * length)) if run == 1 else 1
    tables = torch.randperm(CACHED_KEYS // BLOCK_ROWS, dtype=torch.int32)[: copies * sequences * blocks]
    owners = torch.arange(sequences, dtype=torch.int32).repeat_interleave(run)
    positions = torch.arange(length - run, length, dtype=torch.int32).repeat(sequences)
    queries = dequantise(*quantise(torch.randn(tokens, heads, WIDTH), row_format), row_format).bfloat16()
    weights = (torch.randn(tokens, heads) * 32 / heads).bfloat16()
    inputs = [
        (queries, weights, keys, Pages(table, owners, positions, BLOCK_ROWS), 1)
        for table in tables.view(copies, sequences, blocks)
    ]

    def score(operands: tuple) -> Scores:
        return index_logits(*operands, LONGEST if run == 1 else length, run == 1, rounded=True)

    def make_pool() -> torch.Tensor:
        return top_k(block_scores(scores, POOL_BLOCK), POOL_BLOCKS)

    def score_pool(operands: tuple) -> Scores:
        return pool_logits(*operands, pool, POOL_BLOCK, rounded=True)

    scores = score(inputs[0])
    last = queries[CHECKED], weights[CHECKED], keys, inputs[0][3].of_tokens(CHECKED), 1
    # Scores are about 50. FP8 keys meet the tensor cores' short sums.
    tolerance = 0.15 if row_format.bits == 8 else 1e-3
    check(name, scores, index_logits_torch(*last, scores.values.shape[1]), selected, tolerance)
    if model == "v4.1":
        pool = make_pool()
        check(name, block_scores(scores, POOL_BLOCK), block_scores_torch(last_rows(scores), POOL_BLOCK), POOL_BLOCKS, 0)
        check(name, score_pool(inputs[0]), pool_logits_torch(*last, pool[CHECKED], POOL_BLOCK), selected, tolerance)
    steps = (
        score,
        lambda operands: top_k(score(operands), selected),
        lambda operands: make_pool(),
        lambda operands: top_k(score_pool(operands), selected),
    )
    times = (
        time_us(*(partial(step, operands) for operands in inputs)) for step in (steps if model == "v4.1" else steps[:2])
    )
    print(f"{name:<48}" + "".join(f"{micros:12.1f}" for micros in times))


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(MODELS):
        raise SystemExit(f"{unknown.pop()} is not one of {', '.join(MODELS)}")
    torch.set_default_device("cuda")
    columns = "logits", "with top-k", "make pool", "reindex"
    print(f"{torch.cuda.get_device_name() + ', us':<48}" + "".join(f"{column:>12}" for column in columns))
    for model in sys.argv[1:] or MODELS:
        row_format = MODELS[model][0]
        values, scales = quantise(torch.randn(CACHED_KEYS // 16, WIDTH), row_format)
        keys = Rows(values.repeat(16, 1), scales.repeat(16, 1), row_format)
        for batch, length in ((1, 8192), (64, 8192), (1, 32768), (64, 32768), (1, LONGEST)):
            measure(model, keys, batch, 1, length)
        for run, length in ((8192, 8192), (4096, 32768)):
            measure(model, keys, 1, run, length)


if __name__ == "__main__":
    main()
