from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from baton.kernels.indexer.queries.reference import index_queries_torch
from baton.kernels.indexer.queries.triton_kernel import index_queries_triton
from baton.kernels.kv_cache.row_formats import (
    FP4_E4M3,
    FP4_E8M0,
    FP4_HADAMARD,
    FP8_E8M0,
    FP8_FLOAT,
    FP8_HADAMARD,
    FP8_WITH_TAIL,
    dequantise,
)
from baton.kernels.kv_cache.store_rows.reference import store_rows_torch
from baton.kernels.kv_cache.store_rows.triton_kernel import store_rows_triton
from tests.support.direct import POISON
from tests.support.packed_rows import poisoned_rows, rotary

GOLDENS = Path(__file__).parents[2] / "data" / "deepseek-v4.1-tiny" / "expected.safetensors"
FORMATS = {"fp8_e8m0_32": FP8_E8M0, "fp4_e4m3_16": FP4_E4M3, "fp4_e8m0_32": FP4_E8M0}
STORES = [store_rows_torch, store_rows_triton]


def golden(name, device):
    with safe_open(GOLDENS, "pt") as tensors:
        return tensors.get_tensor(f"quant/{name}").to(device)


def stored(store, x, row_format, gain=None, positions=None, ratio=1):
    """Token t writes to slot 2 + t."""
    tokens, width = x.shape
    rows = poisoned_rows(tokens + 3, width, row_format, x.dtype, x.device)
    slots = torch.arange(2, tokens + 2, dtype=torch.int32, device=x.device)
    positions = torch.zeros_like(slots) if positions is None else positions
    store(x, gain, 1e-20, rotary(100, 32, x.device), positions, slots, ratio, rows)
    return rows


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("name", FORMATS)
def test_quantisers_match_the_goldens(device, store, name):
    rows = stored(store, golden("input", device), FORMATS[name])
    assert torch.equal(dequantise(rows.values, rows.scales, rows.format)[2:-1], golden(name, device))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("width", "ratio"), [(64, 2), (512, 1)])
def test_kernel_writes_the_references_bytes(device, name, width, ratio):
    torch.manual_seed(0)
    tokens = 96 if device.type == "cuda" else 24
    x = (torch.randn(tokens, width + 32) * torch.logspace(-9, 5, tokens)[:, None]).to(device)[:, 32:]
    x[1] = 0
    positions = torch.arange(tokens, dtype=torch.int32, device=device)
    reference, kernel = (stored(store, x, FORMATS[name], None, positions, ratio) for store in STORES)
    assert torch.equal(kernel.values, reference.values)
    assert torch.equal(kernel.scales, reference.scales)
    written = (kernel.scales != POISON).any(1).nonzero().flatten()
    assert written.tolist() == list(range(2 // ratio, (tokens + 2) // ratio))


@pytest.mark.parametrize(
    ("row_format", "width", "lead"),
    [
        (FP8_WITH_TAIL, 128, False),
        (FP8_WITH_TAIL, 512, False),
        (FP8_FLOAT, 512, False),
        (FP8_HADAMARD, 128, True),
        (FP4_HADAMARD, 128, False),
    ],
)
def test_tails_float_scales_and_transforms_give_the_references_bytes(device, row_format, width, lead):
    torch.manual_seed(0)
    x = (torch.randn(12, width) * torch.logspace(-9, 5, 12)[:, None]).to(device)
    places = torch.arange(12, dtype=torch.int32, device=device)
    reference, kernel = (poisoned_rows(24, width, row_format, x.dtype, device) for _ in STORES)
    for store, rows in zip(STORES, (reference, kernel), strict=True):
        store(x, None, 0, rotary(12, 64, device), places, 23 - 2 * places, 1, rows, lead=lead)
    assert torch.equal(kernel.values, reference.values)
    assert torch.equal(kernel.scales, reference.scales)


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_a_pair_is_normalised_and_turned_to_its_first_position(device, store, dtype):
    torch.manual_seed(0)
    x, gain = torch.randn(4, 128, device=device).to(dtype), torch.randn(128, device=device).to(dtype)
    x[3] = 0
    rows = stored(store, x, None, gain, torch.arange(6, 10, dtype=torch.int32, device=device), ratio=2)
    expected = x[1].double() / x[1].double().square().mean().sqrt() * gain
    turns = torch.view_as_complex(rotary(7, 32, device)[6].double().view(-1, 2))
    torch.view_as_complex(expected[-32:].view(-1, 2)).mul_(turns)
    torch.testing.assert_close(rows.values[1], expected.to(dtype))
    assert not rows.values[2].any()


@pytest.mark.parametrize(
    ("row_format", "lead"), [(None, False), (FP4_E8M0, False), (FP4_HADAMARD, False), (FP8_HADAMARD, True)]
)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_index_queries_equal_the_references(device, row_format, lead, dtype):
    torch.manual_seed(0)
    queries = torch.randn(3, 32, 128, device=device).to(dtype)
    positions = torch.tensor([0, 5, 99], dtype=torch.int32, device=device)
    operands = queries, rotary(100, 64, device), positions, poisoned_rows(1, 128, row_format, dtype, device), lead
    prepared = index_queries_triton(*operands)
    assert torch.equal(prepared, index_queries_torch(*operands))
    assert torch.equal(prepared[0], queries[0]) == (row_format is None)
