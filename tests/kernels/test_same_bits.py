"""A row's bits in steps of every size, through the entry points and at the widths that the engine uses.

Paged attention, the indexer, mHC, plain products and log-probabilities have this test beside their others.
"""

import pytest
import torch

from baton.kernels.attention.attended_rows import Listed, Paged
from baton.kernels.attention.latent import Queries, latent_attention
from baton.kernels.attention.sparse import rounded_sparse_attention, sparse_attention
from baton.kernels.engram import add_gated_value
from baton.kernels.gemm.activations import swiglu
from baton.kernels.gemm.gated_silu import gated_silu
from baton.kernels.indexer.queries import index_queries
from baton.kernels.indexer.top_k import Scores, top_k
from baton.kernels.kv_cache.compress_pairs import compress_pairs
from baton.kernels.kv_cache.pool_groups import pool_groups
from baton.kernels.kv_cache.rotate_and_store import HeadNorms, rotate_and_store
from baton.kernels.kv_cache.row_formats import FP4_E4M3, FP4_E8M0, FP8_E8M0, FP8_FLOAT, FP8_HADAMARD, FP8_WITH_TAIL
from baton.kernels.kv_cache.store_rows import store_rows
from baton.kernels.moe.routing import Gate, combine, route
from baton.kernels.moe.softmax_routing import Routing, choose_experts
from baton.kernels.norm.gated import gated_norm
from baton.kernels.norm.layer import layer_norm
from baton.kernels.norm.rms import add_rms_norm, rounded_rms_norm
from baton.models.layers.linear import Linear, Part
from tests.support.expert_kernels import COUNT, HELD, TOP_K, block, fp4, plain
from tests.support.matrices import StoredMatrices, v41_moe
from tests.support.packed_rows import poisoned_rows, random_rows, rotary, scattered_pages
from tests.support.same_bits import assert_rows_independent

pytestmark = pytest.mark.gpu
CONTEXT = 20_000


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


def cached(width, row_format, count=4096):
    return random_rows(count, torch.arange(count, device="cuda"), width, row_format, torch.bfloat16, "cuda")


def lists(tokens, length):
    slots = torch.randint(4096, (tokens, length), dtype=torch.int32, device="cuda")
    return slots.masked_fill(torch.arange(length, device="cuda") > torch.randint_like(slots[:, :1], 2 * length), -1)


def scattered_tokens(ratio):
    """300 sequences' last tokens, which see from none to many segments of rows."""
    positions = torch.randint(CONTEXT, (300,)).tolist()
    pages, _, count = scattered_pages(
        [range(each, each + 1) for each in positions], 64 // min(ratio, 64), ratio, "cuda"
    )
    pages.table.remainder_(count := min(count // pages.block_rows, 64))
    return pages, count * pages.block_rows


@pytest.mark.parametrize(
    ("heads", "width", "window_format", "history_format", "ratio"),
    [
        (64, 512, FP8_E8M0, FP4_E4M3, 0),
        (32, 512, FP8_E8M0, FP4_E4M3, 0),
        (8, 512, FP8_E8M0, FP4_E4M3, 0),
        (8, 128, FP8_E8M0, FP4_E4M3, 0),
        (64, 512, FP8_WITH_TAIL, FP8_WITH_TAIL, 0),
        (64, 512, FP8_WITH_TAIL, FP8_WITH_TAIL, 128),
        (64, 512, None, None, 0),
    ],
    ids=["v4.1", "one of 2 ranks", "one of 8 ranks", "narrow", "v4 selected", "v4 whole", "unpacked"],
)
def test_sparse_attention(heads, width, window_format, history_format, ratio):
    pages, count = scattered_tokens(ratio or 1)
    queries, sinks, table = (
        4 * normal(300, heads, width),
        normal(heads).float(),
        rotary(CONTEXT, min(64, width // 4), "cuda"),
    )
    window, history = cached(width, window_format), cached(width, history_format, max(count, 4096))
    near, far, query_eps = lists(300, 128), lists(300, 512), 1e-6 if window_format is FP8_WITH_TAIL else None

    def attend(rows):
        own = pages.of_tokens(rows)
        seen = Paged(history, own, ratio, CONTEXT // ratio) if ratio else Listed(history, far[rows].clone())
        operands = queries[rows], sinks, table, own.positions, Listed(window, near[rows].clone()), seen
        outputs = sparse_attention(*operands, query_eps=query_eps)
        rounded = rounded_sparse_attention(*operands, groups=heads // 8, query_eps=query_eps)
        return outputs, rounded.values, rounded.scales

    assert_rows_independent(attend, 300)


@pytest.mark.parametrize(
    ("heads", "row_format", "listed"), [(128, FP8_FLOAT, True), (64, None, True), (128, FP8_FLOAT, False)], ids=str
)
def test_latent_attention(heads, row_format, listed):
    (pages, _), whole, table = scattered_tokens(1), normal(300, heads, 576), rotary(CONTEXT, 64, "cuda")
    latents, keys, slots = cached(512, row_format), cached(64, None).values, lists(300, 2048)

    def attend(rows):
        own = pages.of_tokens(rows)
        queries = Queries(whole[rows, :, :512].contiguous(), whole[rows, :, 512:], table, own.positions, 0.1)
        return latent_attention(
            queries, Listed(latents, slots[rows]) if listed else Paged(latents, own, 1, CONTEXT), keys
        )

    assert_rows_independent(attend, 300)


def test_latent_attention_without_rotation():
    (pages, _), queries = scattered_tokens(1), normal(300, 64, 512)
    latents, slots = cached(512, FP8_FLOAT), lists(300, 2052)

    def attend(rows):
        own = Queries(queries[rows], queries[rows, :, :0], None, pages.positions[rows].clone(), 0.1)
        return latent_attention(own, Listed(latents, slots[rows]), None)

    assert_rows_independent(attend, 300)


@pytest.mark.parametrize(
    ("outputs", "depth", "groups"), [(1792, 5120, 1), (32768, 1280, 1), (8192, 4096, 8), (5120, 288, 1), (256, 64, 4)]
)
def test_fp8_linear(device, outputs, depth, groups):
    linear = Linear(StoredMatrices(device).source(torch.bfloat16), depth, Part("a", outputs), groups=groups)
    x = normal(4100, groups * depth)
    assert_rows_independent(lambda rows: linear(x[rows]), len(x))


@pytest.mark.parametrize(("hidden", "inner", "experts", "top_k"), [(5120, 2304, 24, 6), (256, 64, 8, 3)])
def test_fp4_experts_with_a_shared_one(device, hidden, inner, experts, top_k):
    moe = v41_moe(StoredMatrices(device).source(torch.bfloat16), hidden, inner, experts, top_k, 1.5, 10.0)
    x = normal(2100, hidden)
    assert_rows_independent(lambda rows: moe(x[rows]), len(x))


@pytest.mark.parametrize("kind", [fp4, block, plain])
def test_experts_of_which_a_rank_holds_some(device, kind):
    run, x = kind(StoredMatrices(device), torch.bfloat16, 1024, 256), normal(600, 1024)
    weights, chosen = torch.rand(600, COUNT, device=device).topk(TOP_K)
    local = chosen.clamp(max=HELD).int()

    def mix(rows):
        own = local[rows].clone()
        return combine(run(x[rows], own, weights[rows].clone(), count=HELD, among=COUNT), None, own, HELD)

    assert_rows_independent(mix, 600)


@pytest.mark.parametrize(("experts", "depth"), [(384, 5120), (256, 7168), (8, 256)])
def test_biased_routing(experts, depth):
    x, gate = normal(1100, depth), Gate(normal(experts, depth) * depth**-0.5, normal(experts).float(), 6, 1.5, True)
    assert_rows_independent(lambda rows: route(x[rows], gate), len(x))


@pytest.mark.parametrize("groups", [1, 8])
def test_sigmoid_routing(groups):
    x, weight, bias = normal(1100, 7168), normal(256, 7168) * 7168**-0.5, normal(256).float()
    gate = Gate(weight, bias, 8, 2.5, True, sigmoid=True, groups=groups, kept_groups=max(1, groups // 2))
    assert_rows_independent(lambda rows: route(x[rows], gate), len(x))


def test_hashed_routing_beside_images():
    x, table = normal(1100, 4096), normal(500, 256).topk(6).indices.int()
    ids, in_image = torch.randint(500, (len(x),), dtype=torch.int32, device="cuda"), normal(len(x)) > 0
    gate = Gate(normal(256, 4096) / 64, normal(256).float(), 6, 1.5, True, normal(256).float(), table)
    assert_rows_independent(lambda rows: route(x[rows], gate, in_image[rows].clone(), ids[rows]), len(x))


@pytest.mark.parametrize(("routing", "biased"), [(Routing(256, 8, 1, True), False), (Routing(32, 4, 0, True), True)])
def test_softmax_routing(routing, biased):
    logits = normal(1100, routing.experts + 16 * routing.shared, dtype=torch.float32)
    bias = normal(routing.experts).float() if biased else None
    assert_rows_independent(lambda rows: choose_experts(logits[rows], routing, bias), len(logits))


@pytest.mark.parametrize(("k", "longest"), [(512, 40_000), (2048, 40_000), (512, 3000)])
def test_top_k_with_ties(k, longest):
    values = (normal(300, longest, dtype=torch.float32) * 30).round()
    lengths = torch.randint(longest, (300,), dtype=torch.int32, device="cuda")

    def choose(rows):
        scores = Scores.empty(len(lengths[rows]), longest, values.device)
        scores.values[:, :longest], scores.lengths[:] = values[rows], lengths[rows]
        return top_k(scores, k)

    assert_rows_independent(choose, 300)


def test_norms_and_activations():
    x, residual, gain = normal(600, 4096), normal(600, 4096), normal(4096)

    def run(rows):
        by_head = gated_norm(x[rows].view(-1, 32, 128), residual[rows], gain[:128].float(), 1e-6)
        rounded = swiglu(x[rows], 10.0, rounded=True)
        keys = layer_norm(x[rows, :128], gain[:128], gain[128:256], 1e-6)
        return *add_rms_norm(x[rows], residual[rows], gain, 1e-6), by_head, keys, gated_silu(x[rows]), *rounded[:2]

    assert_rows_independent(run, 600)


def test_norms_that_do_more():
    terms, residual, gain, memories = normal(600, 4, 2048), normal(600, 2048), normal(4, 2048), normal(600, 5 * 2048)
    turns, slots = normal(600, 64, dtype=torch.float32).mul(1j).exp(), torch.arange(600, device="cuda").int()

    def run(rows):
        latent, cache = rounded_rms_norm(residual[rows, :1280], gain[0, :1280], 1e-6), normal(2, 10, 64, 4, 128)
        norms = HeadNorms(gain[0, :128], gain[1, :128], 1e-6)
        queries = rotate_and_store(residual[rows], turns[rows], norms, *cache, slots[rows].clone())
        remembered = add_gated_value(terms[rows], memories[rows], gain.float(), 1e-6)
        added = add_rms_norm(terms[rows], residual[rows], gain[0], 1e-6)
        return latent.values, *latent.rounded[:2], queries, cache[0].flatten(0, 1)[rows], remembered, *added

    assert_rows_independent(run, 600)


@pytest.mark.parametrize(("ratio", "halves", "width"), [(2, 1, 512), (4, 2, 640), (4, 1, 128), (128, 1, 512)])
def test_groups_that_begin_in_an_earlier_step(ratio, halves, width):
    pages, _, count = scattered_pages([range(600)], 64, 1, "cuda")
    slots, ends = pages.slots(pages.positions[:, None])[:, 0], (pages.positions[:, None] + 1) % ratio == 0
    inputs, pending = (normal(rows, 2 * halves * width, dtype=torch.float32) for rows in (600, count))
    bias = normal(ratio, halves * width, dtype=torch.float32)

    def pool(rows):
        own = pages.of_tokens(rows)
        if ratio == 2:
            pooled = compress_pairs(inputs[rows], bias[0], 1e-6, own.positions, own.positions * 0, slots[rows], pending)
        else:
            pooled = pool_groups(inputs[rows], bias, halves, own, slots[rows], pending)
        return pooled.where(ends[rows], 0)

    assert_rows_independent(pool, 600)


@pytest.mark.parametrize(("width", "row_format"), [(512, FP8_E8M0), (128, FP4_E8M0), (128, FP8_HADAMARD)], ids=str)
def test_cached_rows_and_index_queries(width, row_format):
    x, gain, table = normal(600, 32, width), normal(width), rotary(600, 64, "cuda")
    positions = torch.arange(600, dtype=torch.int32, device="cuda")

    def run(rows):
        cache = poisoned_rows(600, width, row_format, torch.bfloat16, "cuda")
        store_rows(x[rows, 0], gain, 1e-6, table, positions[rows], positions[rows], 1, cache)
        queries = [index_queries(x[rows], table, positions[rows], cache)] if width == 128 else []
        return cache.values[rows], cache.scales[rows], *queries

    assert_rows_independent(run, 600)
