import math

import pytest
import torch

from baton.kernels.kv_cache.rotate_and_store import HeadNorms
from baton.kernels.kv_cache.rotate_and_store.reference import rotate_and_store_torch
from baton.kernels.kv_cache.rotate_and_store.triton_kernel import rotate_and_store_triton


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(9, 3, 64), (7, 1, 96), (2, 2, 256)])
def test_kernel_matches_reference_and_writes_only_its_slots(device, dtype, normed, heads, kv_heads, head_dim):
    torch.manual_seed(0)
    slots = torch.tensor([31, 8, 9, 17], dtype=torch.int32, device=device)
    qkv = torch.randn(4, (heads + 2 * kv_heads) * head_dim, device=device).to(dtype)
    turns = torch.polar(torch.tensor(1.2, device=device), torch.randn(4, head_dim // 2, device=device) * 3)
    norms = HeadNorms(*torch.randn(2, head_dim, device=device).to(dtype), 0.1) if normed else None
    original, results = qkv.clone(), []
    for run in (rotate_and_store_triton, rotate_and_store_torch):
        cache = torch.full((2, 4, 8, kv_heads, head_dim), math.nan, dtype=dtype, device=device)
        results.append((run(qkv, turns, norms, *cache, slots), cache))
        assert cache.isfinite().sum() == 2 * len(slots) * kv_heads * head_dim
        assert torch.equal(cache[1].flatten(0, 1)[slots].flatten(1), qkv[:, -kv_heads * head_dim :])
        assert torch.equal(qkv, original)
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("run", [rotate_and_store_triton, rotate_and_store_torch])
def test_an_fp8_cache_gets_the_nearest_values_and_saturates(device, run):
    torch.manual_seed(0)
    qkv, slots = torch.randn(3, 4 * 64, device=device), torch.tensor([5, 0, 2], dtype=torch.int32, device=device)
    qkv[0] *= 1000
    turns = torch.full((3, 32), 1j, device=device)
    exact, rounded = (torch.zeros(2, 1, 8, 1, 64, device=device).to(each) for each in (qkv.dtype, torch.float8_e4m3fn))
    assert torch.equal(run(qkv, turns, None, *rounded, slots), run(qkv, turns, None, *exact, slots))
    assert exact.abs().amax((1, 2, 3, 4)).min() > 1000
    assert torch.equal(rounded.float(), exact.clamp(-448, 448).to(rounded.dtype).float())
