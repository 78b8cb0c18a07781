import math

import pytest
import torch

from baton.kernels.logprobs.reference import logprobs_torch
from baton.kernels.logprobs.triton_kernel import logprobs_triton
from tests.support.same_bits import assert_rows_independent


@pytest.mark.parametrize("measure", [logprobs_torch, logprobs_triton], ids=["torch", "triton"])
@pytest.mark.parametrize(("vocab", "top"), [(5, 5), (4099, 0), (4099, 20)])
def test_the_best_tokens_are_those_of_a_stable_sort(device, measure, vocab, top):
    torch.manual_seed(0)
    logits = torch.randn(4, vocab, device=device) * 4
    logits[1] = (logits[1] / 3).round()  # ties, within tiles and across them
    logits[2] = -7.0
    logits[3, : vocab // 2 + 1] -= math.inf if vocab > top else 0  # a whole tile
    tokens = torch.full((4,), vocab - 1, dtype=torch.int32, device=device)
    expected = logits.double().log_softmax(1)
    order = logits.argsort(dim=1, descending=True, stable=True)[:, :top]
    chosen, ids, values = measure(logits, tokens, top)
    assert torch.equal(ids.long(), order)
    torch.testing.assert_close(chosen.double(), expected[:, -1], atol=1e-5, rtol=0)
    torch.testing.assert_close(values.double(), expected.gather(1, order), atol=1e-5, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("vocab", [129280, 50257])
def test_a_rows_bits_do_not_depend_on_the_others(device, vocab):
    torch.manual_seed(0)
    logits, tokens = torch.randn(600, vocab, device=device), torch.randint(vocab, (600,), device=device).int()
    assert_rows_independent(lambda rows: logprobs_triton(logits[rows], tokens[rows], 5), 600)
