"""Times sparse attention at released sizes.

    python -m benchmarks.kernels.sparse_attention [v4.1] [v4] [v3.2]

V4.1 and V4 have 64 heads over 128 window rows and 512 compressed rows; V3.2 has 128 heads over 2,048 latents. The time
includes rotations, and V4's query norm. Data is random, and each case is checked against the torch reference first.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from baton.kernels.attention.attended_rows import Listed
from baton.kernels.attention.latent import Queries, latent_attention
from baton.kernels.attention.latent.reference import latent_attention_torch
from baton.kernels.attention.sparse import rounded_sparse_attention, sparse_attention
from baton.kernels.attention.sparse.reference import sparse_attention_torch
from baton.kernels.gemm import activations
from baton.kernels.kv_cache.row_formats import FP4_E4M3, FP8_E8M0, FP8_FLOAT, FP8_WITH_TAIL, RowFormat, Rows, quantise
from baton.kernels.kv_cache.tail_rotation import rotation_table
from benchmarks.kernels.timing import time_us

WIDTH, ROTATED, WINDOW, GROUPS = 512, 64, 128, 8
CACHED_ROWS = 1 << 20
CHECKED = slice(-64, None)

# (each token's first window slot, the rows to select from) -> (the call, the reference's last outputs, multiplications)
Case = Callable[[Tensor, int], tuple[partial[Tensor], Callable[[], Tensor], int]]


def random_rows(row_format: RowFormat) -> Rows:
    return Rows(*quantise(torch.randn(CACHED_ROWS, WIDTH), row_format), row_format)


def windowed(window_format: RowFormat, history_format: RowFormat, query_eps: float | None) -> Case:
    windows, history, heads, selected = random_rows(window_format), random_rows(history_format), 64, 512

    def case(starts: Tensor, history_rows: int) -> tuple:
        tokens = len(starts)
        queries, positions = torch.randn(tokens, heads, WIDTH).bfloat16(), torch.arange(tokens, dtype=torch.int32)
        shared = torch.randn(heads), rotation_table(torch.rand(ROTATED // 2), tokens)
        lists = (
            Listed(windows, (starts[:, None] + torch.arange(WINDOW)).int()),
            Listed(history, torch.randint(history_rows, (tokens, selected), dtype=torch.int32)),
        )
        last = (
            queries[CHECKED],
            *shared,
            positions[CHECKED],
            *(Listed(each.rows, each.slots[CHECKED]) for each in lists),
        )
        call = partial(sparse_attention, queries, *shared, positions, *lists, query_eps=query_eps)
        reference = partial(sparse_attention_torch, *last, query_eps=query_eps)
        return call, reference, 2 * tokens * heads * (WINDOW + selected) * WIDTH

    return case


def latent() -> Case:
    latents, keys, heads, selected = random_rows(FP8_FLOAT), torch.randn(CACHED_ROWS, ROTATED).bfloat16(), 128, 2048

    def case(starts: Tensor, history_rows: int) -> tuple:
        tokens = len(starts)
        main, turning = (torch.randn(tokens, heads, width).bfloat16() for width in (WIDTH, ROTATED))
        positions = torch.arange(selected, selected + tokens, dtype=torch.int32)
        rotary = rotation_table(torch.rand(ROTATED // 2), selected + tokens)
        slots = torch.randint(history_rows, (tokens, selected), dtype=torch.int32)

        def operands(part: slice) -> tuple:
            return Queries(main[part], turning[part], rotary, positions[part], 0.04), Listed(latents, slots[part]), keys

        call, reference = (
            partial(latent_attention, *operands(slice(None))),
            partial(latent_attention_torch, *operands(CHECKED)),
        )
        return call, reference, tokens * heads * selected * (2 * WIDTH + ROTATED)

    return case


MODELS: dict[str, Callable[[], Case]] = {
    "v4.1": partial(windowed, FP8_E8M0, FP4_E4M3, None),
    "v4": partial(windowed, FP8_WITH_TAIL, FP8_WITH_TAIL, 1e-6),
    "v3.2": latent,
}


def measure(name: str, case: Case, starts: Tensor, history_rows: int) -> None:
    """`starts` is [copies, tokens]: the first window slot of each token, in each copy of the inputs."""
    calls, references, products = zip(*(case(first_slots, history_rows) for first_slots in starts), strict=True)
    expected = references[0]().float()
    error = float((calls[0]()[CHECKED] - expected).norm() / expected.norm())
    if not error < 8e-3:
        raise SystemExit(f"{name}: relative error {error:.1e}")
    micros = time_us(*calls)
    print(f"{name:<44}{micros:9.1f} us{2 * products[0] / micros / 1e6:7.0f} TFLOP/s   error {error:.1e}")


def measure_rounding(name: str, call: partial[Tensor]) -> None:
    apart = time_us(lambda: activations.quantise(call().flatten(1), GROUPS))
    fused = time_us(partial(rounded_sparse_attention, *call.args, groups=GROUPS, **call.keywords))
    print(f"{name:<44}{fused:9.1f} us, or {apart:.1f} with a kernel of its own")


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(MODELS):
        raise SystemExit(f"{unknown.pop()} is not one of {', '.join(MODELS)}")
    torch.set_default_device("cuda")
    print(torch.cuda.get_device_name())
    for model in sys.argv[1:] or MODELS:
        case = MODELS[model]()
        for batch in (1, 16, 64, 256):
            starts = torch.randint(CACHED_ROWS // WINDOW, (16 if batch <= 64 else 4, batch)) * WINDOW
            measure(f"{model} decode, batch {batch}", case, starts, CACHED_ROWS)
        for tokens, rows in ((4096, 8192), (4096, 131072), (8192, 8192)):
            measure(f"{model} prefill, {tokens} tokens, {rows} rows", case, torch.arange(tokens)[None], rows)
        if model != "v3.2":
            measure_rounding(f"{model} the last, rounded to FP8", case(torch.arange(tokens), rows)[0])


if __name__ == "__main__":
    main()
