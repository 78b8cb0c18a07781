"""Times sparse attention at DeepSeek-V4.1's sizes: 64 heads over 128 FP8 window rows and 512 FP4 compressed rows.

    python -m benchmarks.kernels.sparse_attention

The time includes both rotations. Data is random, and each case is checked against the torch twin first.
"""

from functools import partial

import torch

from baton.kernels.row_formats import FP4_E4M3, FP8_E8M0, RowFormat, Rows, quantise
from baton.kernels.sparse_attention import Listed, sparse_attention, sparse_attention_torch
from baton.kernels.tail_rotation import rotation_table
from benchmarks.kernels.timing import time_us

HEADS, WIDTH, ROTATED, WINDOW, SELECTED = 64, 512, 64, 128, 512
CACHED_ROWS = 1 << 20
CHECKED_TOKENS = 64


def random_rows(row_format: RowFormat) -> Rows:
    return Rows(*quantise(torch.randn(CACHED_ROWS, WIDTH), row_format), row_format)


def measure(name: str, windows: Rows, history: Rows, starts: torch.Tensor, history_rows: int) -> None:
    """`starts` is [copies, tokens]: the first window slot of each token, in each copy of the inputs."""
    tokens = starts.shape[1]
    positions = torch.arange(tokens, dtype=torch.int32)
    shared = torch.randn(HEADS), rotation_table(torch.rand(ROTATED // 2), tokens)
    calls = []
    for first_slots in starts:
        queries = torch.randn(tokens, HEADS, WIDTH, dtype=torch.bfloat16)
        window_slots = (first_slots[:, None] + torch.arange(WINDOW)).int()
        history_slots = torch.randint(history_rows, (tokens, SELECTED), dtype=torch.int32)
        lists = Listed(windows, window_slots), Listed(history, history_slots)
        calls.append(partial(sparse_attention, queries, *shared, positions, *lists))

    last = slice(-CHECKED_TOKENS, None)
    last_lists = (Listed(listed.rows, listed.slots[last]) for listed in lists)
    expected = sparse_attention_torch(queries[last], *shared, positions[last], *last_lists).float()
    error = float((calls[-1]()[last] - expected).norm() / expected.norm())
    if not error < 8e-3:
        raise SystemExit(f"{name}: relative error {error:.1e}")
    micros = time_us(*calls)
    teraflops = 4 * tokens * HEADS * (WINDOW + SELECTED) * WIDTH / micros / 1e6
    print(f"{name:<40}{micros:9.1f} us{teraflops:7.0f} TFLOP/s   error {error:.1e}")


def main() -> None:
    torch.set_default_device("cuda")
    print(torch.cuda.get_device_name())
    windows, history = random_rows(FP8_E8M0), random_rows(FP4_E4M3)
    for batch in (1, 16, 64, 256):
        starts = torch.randint(CACHED_ROWS // WINDOW, (16 if batch <= 64 else 4, batch)) * WINDOW
        measure(f"decode, batch {batch}", windows, history, starts, CACHED_ROWS)
    for tokens, rows in ((4096, 8192), (4096, 131072), (8192, 8192)):
        measure(f"prefill, {tokens} tokens, {rows} rows", windows, history, torch.arange(tokens)[None], rows)


if __name__ == "__main__":
    main()
