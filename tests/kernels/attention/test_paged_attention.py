import itertools
import math
from dataclasses import replace

import pytest
import torch

from baton.kernels.attention.paged import PagedSequences
from baton.kernels.attention.paged.launch import paged_attention_triton
from baton.kernels.attention.paged.reference import paged_attention_torch
from baton.kernels.kv_cache.rotate_and_store.triton_kernel import rotate_and_store_triton

TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}
both_forms = pytest.mark.parametrize("attend", [paged_attention_torch, paged_attention_triton], ids=["torch", "triton"])


class Case:
    """Sequences of (cached, new) tokens, on scattered blocks. Every other slot holds NaN, as does block 0."""

    def __init__(
        self,
        spans,
        device,
        dtype=torch.float32,
        heads=6,
        kv_heads=2,
        head_dim=16,
        block_tokens=16,
        window=0,
        sinks=False,
    ):
        torch.manual_seed(0)
        self.window, self.sinks = window, torch.randn(heads, device=device) * 3 if sinks else None
        self.spans, self.device, self.dtype = spans, device, dtype
        needed = [-(-sum(span) // block_tokens) for span in spans]
        shape = (2, 1 + sum(needed), block_tokens, kv_heads, head_dim)
        self.cache = torch.full(shape, math.nan, dtype=dtype, device=device)
        self.table = torch.zeros(len(spans), max(needed) + 3, dtype=torch.int32, device=device)
        self.queries, self.expected = [], []
        for row, ((cached, new), blocks) in enumerate(
            zip(spans, torch.randperm(sum(needed)).split(needed), strict=True)
        ):
            self.table[row, : len(blocks)] = blocks + 1
            places = torch.arange(cached + new, device=device)
            history = torch.randn(2, cached + new, kv_heads, head_dim, device=device).to(dtype)
            self.cache[:, self.table[row, places // block_tokens], places % block_tokens] = history
            self.queries.append(torch.randn(new, heads, head_dim, device=device).to(dtype) * 2)
            keys, values = history.double().repeat_interleave(heads // kv_heads, dim=2)
            scores = torch.einsum("qhd,khd->hqk", self.queries[-1].double(), keys) / head_dim**0.5
            scores.masked_fill_(places > places[cached:, None], -math.inf)
            if window:
                scores.masked_fill_(places <= places[cached:, None] - window, -math.inf)
                self.table[row, : max(0, cached - window + 1) // block_tokens] = 0
            if sinks:
                scores = torch.cat([scores, self.sinks.double()[:, None, None].expand(-1, new, 1)], 2)
            self.expected.append(torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : cached + new], values))

    def inputs(self, rows=None):
        rows = rows or range(len(self.spans))
        sizes = [self.spans[row][1] for row in rows]
        columns = (
            [row for row in rows for _ in range(self.spans[row][1])],
            [place for row in rows for place in range(self.spans[row][0], sum(self.spans[row]))],
            [0, *itertools.accumulate(sizes)],
        )
        tensors = (torch.tensor(column, dtype=torch.int32, device=self.device) for column in columns)
        queries = torch.cat([self.queries[row] for row in rows])
        return queries, *self.cache, PagedSequences(self.table, *tensors, max(sizes), window=self.window)

    def check(self, actual):
        assert actual.dtype == self.dtype
        torch.testing.assert_close(actual.double(), torch.cat(self.expected), atol=TOLERANCE[self.dtype], rtol=0)


@both_forms
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_tokens"),
    [(6, 2, 64, 16), (7, 1, 96, 8), (4, 1, 128, 256), (1, 1, 256, 32), (20, 1, 8, 64)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_mixed_batch(device, attend, dtype, heads, kv_heads, head_dim, block_tokens):
    spans = [(0, 1), (0, 9), (135, 1), (30, 0), (127, 3)]
    case = Case(spans, device, dtype, heads, kv_heads, head_dim, block_tokens)
    case.check(attend(*case.inputs()))


@both_forms
def test_chunks_around_tile_edges(device, attend):
    case = Case([(0, 128), (63, 43), (64, 42), (65, 2), (1, 86)], device, torch.float16, heads=3, kv_heads=1)
    case.check(attend(*case.inputs()))


@both_forms
@pytest.mark.parametrize(("window", "sinks"), [(0, True), (1, False), (21, False), (128, True)])
def test_windows_and_sinks(device, attend, window, sinks):
    spans = [(0, 1), (0, 9), (0, 140), (20, 1), (127, 1), (128, 1), (300, 1), (30, 0), (126, 3), (250, 40)]
    case = Case(spans, device, heads=4, window=window, sinks=sinks)
    case.check(attend(*case.inputs(), case.sinks))


@pytest.mark.parametrize("window", [0, 600])
def test_contexts_around_the_edges_of_segments(device, window):
    spans = [(511, 1), (512, 1), (2200, 1), (1000, 30), (2040, 9)]
    case = Case(spans, device, torch.float16, heads=3, kv_heads=1, window=window, sinks=bool(window))
    case.check(paged_attention_triton(*case.inputs(), case.sinks))


@both_forms
def test_a_context_whose_segments_have_grown(device, attend):
    case = Case([(9300, 1), (9214, 3)], device, torch.float16, heads=1, kv_heads=1, block_tokens=256)
    case.check(attend(*case.inputs()))


@pytest.mark.parametrize("heads", [3, 9], ids=["split", "too wide to split"])
def test_speculative_steps(device, heads):
    case = Case([(126, 5), (0, 3), (40, 0), (300, 1), (128, 2)], device, torch.float16, heads=heads, kv_heads=1)
    *tensors, sequences = case.inputs()
    case.check(paged_attention_triton(*tensors, replace(sequences, max_drafts=4)))


@pytest.mark.parametrize("head_dim", [16, 128])
def test_drafts_beside_prompt_chunks(device, head_dim):
    spans = [(260, 4), (126, 3), (300, 1), (0, 0), (20, 5), (0, 2), (7, 40)]
    case = Case(spans, device, torch.float16, heads=3, kv_heads=1, head_dim=head_dim)
    *tensors, sequences = case.inputs()
    case.check(paged_attention_triton(*tensors, replace(sequences, max_drafts=3)))


@both_forms
def test_skipping_the_first_position(device, attend):
    case = Case([(0, 1), (1, 1), (140, 1)], device, heads=1, kv_heads=1)
    queries, keys, values, sequences = case.inputs()
    for row, (cached, _) in enumerate(case.spans[1:], 1):
        k, v = case.cache[:, case.table[row]].flatten(1, 3)[:, 1 : cached + 1].double()
        case.expected[row] = ((queries[row].double() @ k.T / 4).softmax(1) @ v)[None]
    case.check(attend(queries, keys, values, replace(sequences, skips_first=True)))


def test_reference_batches_decodes_of_very_different_lengths(device):
    case = Case([(cached, 1) for cached in (3, 2500, 0, 400, 399, 15, 16, 401, 40, 700)], device)
    case.check(paged_attention_torch(*case.inputs()))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "cache_dtype"),
    [
        (32, 8, 128, 0, torch.bfloat16),
        (16, 2, 256, 0, torch.bfloat16),
        (64, 8, 64, 0, torch.bfloat16),
        (64, 8, 64, 128, torch.bfloat16),
        (14, 2, 96, 0, torch.bfloat16),
        (32, 8, 128, 0, torch.float8_e4m3fn),
    ],
    ids=str,
)
def test_a_tokens_bits_are_the_same_in_prefill_decode_and_drafts(
    device, heads, kv_heads, head_dim, window, cache_dtype
):
    torch.manual_seed(0)
    length, ints = 17_000, {"dtype": torch.int32, "device": device}
    keys, values = torch.randn(2, length // 8, 8, kv_heads, head_dim, device=device).to(cache_dtype)
    queries, table = torch.randn(length, heads, head_dim, device=device).bfloat16(), torch.randperm(length // 8, **ints)
    sinks = torch.randn(heads, device=device) if head_dim == 64 else None

    def attend(starts, count, max_drafts=0):
        positions = (torch.tensor(starts, **ints)[:, None] + torch.arange(count, **ints)).flatten()
        places = positions * 0, positions, torch.arange(len(starts) + 1, **ints) * count
        sequences = PagedSequences(table[None], *places, count, max_drafts, window=window)
        return positions, paged_attention_triton(queries[positions], keys, values, sequences, sinks)

    _, whole = attend([0], length)
    edges = [0, 126, 510, 1023, 8190, 9214, 16_382]
    steps = [([edge], 1) for edge in edges] + [([*range(0, length, 67)], 1), (edges, 4, 3), (edges, 2), (edges, 333)]
    for step in steps:
        positions, outputs = attend(*step)
        assert torch.equal(outputs, whole[positions]), step[1:]


def test_store_and_attention_reach_past_two_billion_elements(device, tmp_path):
    blocks, shape = 2**31 // (16 * 64) + 2, (16, 1, 64)
    size = 2 * blocks * math.prod(shape)
    if device.type == "cuda":
        cache = torch.empty(size, dtype=torch.float16, device=device)
    else:  # a sparse file, which takes neither memory nor disk
        cache = torch.from_file(str(tmp_path / "cache"), shared=True, size=size, dtype=torch.float16)
    keys, values = cache.view(2, blocks, *shape)
    case = Case([(0, 5), (0, 1)], device, torch.float16, heads=1, kv_heads=1, head_dim=64)
    queries, small_keys, small_values, sequences = case.inputs()
    source = case.table[sequences.rows, 0], sequences.positions
    qkv = torch.cat([queries, small_keys[source], small_values[source]], dim=1).flatten(1)
    case.table[:, 0] += blocks - 3
    slots = case.table[sequences.rows, 0] * 16 + sequences.positions
    rotate_and_store_triton(qkv, torch.ones(6, 32, dtype=torch.complex64, device=device), None, keys, values, slots)
    case.check(paged_attention_triton(queries, keys, values, sequences))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(32, 8, 128), (9, 3, 64), (14, 2, 96), (16, 2, 256), (2, 1, 256)]
)
def test_serving_shapes(device, dtype, heads, kv_heads, head_dim):
    spans = [(0, 1025), (9000, 1), (3000, 517), *((cached, 1) for cached in range(0, 2000, 97))]
    case = Case(spans, device, dtype, heads, kv_heads, head_dim)
    case.check(paged_attention_triton(*case.inputs()))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_tokens", "dtype"),
    [(6, 2, 128, 8, torch.float16), (32, 8, 128, 16, torch.bfloat16), (2, 2, 256, 256, torch.bfloat16)],
    ids=str,
)
def test_ragged_chunks_of_wide_heads(device, heads, kv_heads, head_dim, block_tokens, dtype):
    spans = [(0, 3), (127, 2), (5, 0), (128, 33), (700, 1), (63, 130), (1000, 300)]
    case = Case(spans, device, dtype, heads, kv_heads, head_dim, block_tokens)
    case.check(paged_attention_triton(*case.inputs()))


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [2, 4, 8])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(32, 8, 128), (16, 2, 256)])
def test_speculative_serving_shapes(device, heads, kv_heads, head_dim, queries):
    spans = [(9000, queries), (0, queries), (127, queries), (3000, 1)]
    case = Case(spans, device, torch.bfloat16, heads, kv_heads, head_dim, 256)
    *tensors, sequences = case.inputs()
    case.check(paged_attention_triton(*tensors, replace(sequences, max_drafts=queries - 1)))


@pytest.mark.gpu
def test_a_captured_decode_follows_later_positions(device):
    case = Case([(5000, 1), (17, 1)], device, torch.bfloat16, 32, 8, 128)
    *tensors, sequences = case.inputs()
    positions = sequences.positions.clone()
    sequences.positions.zero_()
    paged_attention_triton(*tensors, replace(sequences))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = paged_attention_triton(*tensors, sequences)
    sequences.positions.copy_(positions)
    graph.replay()
    case.check(out)
