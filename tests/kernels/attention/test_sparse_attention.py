import pytest
import torch

from baton.kernels import hardware
from baton.kernels.attention.attended_rows import Listed
from baton.kernels.attention.sparse import rounded_sparse_attention, sparse_attention
from baton.kernels.attention.sparse.reference import sparse_attention_torch
from baton.kernels.attention.sparse.triton_kernel import attend_triton, sparse_attention_triton
from baton.kernels.gemm.activations import quantise
from baton.kernels.kv_cache.row_formats import FP4_E4M3, FP8_E8M0, Rows
from tests.support.packed_rows import random_rows, rotary, split_among

# Relative error of a token's output. Kernel and reference round at different points.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def listed(tokens, count, width, row_format, dtype, device):
    """Lists of odd slots, with holes. The first token's is empty, and the second token's nearly so."""
    rows = random_rows(512, torch.arange(1, 512, 2, device=device), width, row_format, dtype, device)
    slots = torch.randint(256, (tokens, count), dtype=torch.int32, device=device) * 2 + 1
    slots[torch.rand(tokens, count, device=device) < 0.2] = -1
    slots[0], slots[1, :-1] = -1, -1
    return Listed(rows, slots)


def operands_for(tokens, heads, width, counts, packed, dtype, device):
    torch.manual_seed(0)
    queries = (2 * torch.randn(tokens, heads, width, device=device)).to(dtype)
    positions = torch.randint(1000, (tokens,), dtype=torch.int32, device=device)
    window = listed(tokens, counts[0], width, FP8_E8M0 if packed else None, dtype, device)
    history = listed(tokens, counts[1], width, FP4_E4M3 if packed else None, dtype, device) if counts[1] else None
    sinks = 2 * torch.randn(heads, device=device)
    return queries, sinks, rotary(1000, min(64, width // 4), device), positions, window, history


def attend(operands, splits):
    with split_among(splits, operands[0]):
        return sparse_attention_triton(*operands)


def assert_near_reference(outputs, operands):
    expected = sparse_attention_torch(*operands).float().flatten(1)
    errors = (outputs.float().flatten(1) - expected).norm(dim=1)
    assert (errors <= TOLERANCES[outputs.dtype] * expected.norm(dim=1)).all(), errors / expected.norm(dim=1)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(
    ("counts", "packed", "dtype"),
    [
        ((16, 0), True, torch.float32),
        ((37, 70), False, torch.float32),
        ((37, 70), True, torch.float32),
        ((37, 70), True, torch.float16),
        pytest.param((37, 70), True, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_small_shapes_equal_the_reference(device, counts, packed, dtype, splits):
    operands = operands_for(4, 8, 128, counts, packed, dtype, device)
    assert_near_reference(attend(operands, splits), operands)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "counts", "packed", "dtype", "splits"),
    [
        *((64, (128, 512), True, torch.bfloat16, splits) for splits in (1, 2, 4, 10)),
        (64, (128, 0), True, torch.bfloat16, 1),
        *((heads, (128, 512), True, torch.bfloat16, 2) for heads in (8, 16, 32)),  # a rank's share
        (128, (133, 70), True, torch.bfloat16, 2),
        (64, (128, 512), False, torch.bfloat16, 1),
        (64, (128, 512), True, torch.float16, 2),
    ],
)
def test_released_shapes_equal_the_reference(device, heads, counts, packed, dtype, splits):
    operands = operands_for(300, heads, 512, counts, packed, dtype, device)
    outputs = attend(operands, splits)
    assert_near_reference(outputs, operands)
    assert torch.equal(outputs, attend(operands, 1))


def assert_rounded_as_apart(operands, groups):
    rounded = rounded_sparse_attention(*operands, groups=groups, query_eps=0.5)
    expected = quantise(sparse_attention(*operands, query_eps=0.5).flatten(1), groups)
    assert torch.equal(rounded.scales, expected.scales)
    assert torch.equal(rounded.values.view(torch.uint8), expected.values.view(torch.uint8))


@pytest.mark.parametrize("in_triton", [False, True])
def test_small_outputs_are_rounded_as_a_kernel_of_its_own_would(device, in_triton, request):
    if in_triton:
        request.getfixturevalue("triton_path")
    assert_rounded_as_apart(operands_for(4, 8, 128, (37, 70), True, torch.float32, device), 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "groups"), [(8, 1), (64, 8), (128, 16), (64, 4)])
def test_released_outputs_are_rounded_as_a_kernel_of_its_own_would(device, heads, groups):
    operands = operands_for(300, heads, 512, (128, 512), True, torch.bfloat16, device)
    assert_rounded_as_apart(operands, groups)
    is_fused = attend_triton(*operands, 0.5, groups).scales is not None
    assert is_fused == (heads == 8 * groups and hardware.runs_gluon(device))


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [1, 2])
def test_later_rows_may_score_far_higher(device, splits):
    queries, *others = operands_for(300, 64, 512, (128, 512), True, torch.bfloat16, device)
    operands = 16 * queries, *others
    assert_near_reference(attend(operands, splits), operands)


@pytest.mark.gpu
def test_a_graph_follows_new_lists(device):
    *operands, window, history = operands_for(300, 64, 512, (128, 512), True, torch.bfloat16, device)
    sparse_attention_triton(*operands, window, history)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = sparse_attention_triton(*operands, window, history)
    for changed in (window, history):
        changed.slots.copy_(changed.slots.flip(0))
        graph.replay()
        assert_near_reference(outputs, (*operands, window, history))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [8, 64])
def test_rows_past_four_gigabytes_are_reached(device, heads):
    *operands, window, _ = operands_for(4, heads, 512, (128, 0), True, torch.bfloat16, device)
    skipped = 9_000_000
    near = window.rows.values, window.rows.scales
    far = Rows(*(torch.nn.functional.pad(field, (0, 0, skipped, 0)) for field in near), FP8_E8M0)
    moved = Listed(far, torch.where(window.slots >= 0, window.slots + skipped, -1))
    assert torch.equal(
        sparse_attention_triton(*operands, moved, None), sparse_attention_triton(*operands, window, None)
    )
