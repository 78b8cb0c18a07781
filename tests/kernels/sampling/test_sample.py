import math

import pytest
import torch
import triton
import triton.language as tl
from transformers import TopKLogitsWarper, TopPLogitsWarper

from baton.kernels.sampling.reference import gumbel_noise, sample_torch, truncate
from baton.kernels.sampling.scores import gumbel
from baton.kernels.sampling.triton_kernel import sample_triton

both_forms = pytest.mark.parametrize("sample", [sample_torch, sample_triton], ids=["torch", "triton"])


def draw(sample, logits, temperature, seeds=0, positions=0):
    def column(values, dtype):
        return torch.as_tensor(values, dtype=dtype, device=logits.device).expand(len(logits))

    return sample(
        logits, column(temperature, torch.float32), column(seeds, torch.int64), column(positions, torch.int32)
    )


def random_logits(rows, vocab, device):
    return torch.randn(rows, vocab, generator=torch.Generator().manual_seed(vocab)).to(device) * 2


def assert_counts_fit(tokens, probabilities):
    """A chi-squared test at the 0.01% level. The seeds are fixed, so it cannot flake."""
    expected = probabilities.double().cpu() * len(tokens)
    statistic = ((tokens.cpu().bincount(minlength=len(expected)) - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2).double(), statistic / 2) > 1e-4


@pytest.mark.parametrize("temperature", [0.6, 1.0, 2.5])
@pytest.mark.parametrize("counter", ["seeds", "positions"])
def test_tokens_follow_the_tempered_softmax(device, temperature, counter):
    sample = sample_triton if device.type == "cuda" else sample_torch  # the interpreter is too slow for these counts
    logits = torch.linspace(-1.5, 1.5, 24, device=device)
    tokens = draw(sample, logits.expand(100_000, -1), temperature, **{counter: torch.arange(100_000)})
    assert_counts_fit(tokens, (logits / temperature).softmax(0))


def test_neighbouring_seeds_and_positions_are_independent(device):
    logits, counter = torch.zeros(50_000, 8, device=device), torch.arange(1, 50_001)
    base = draw(sample_torch, logits, 1, counter, counter * 2)
    for seed_step, position_step in [(1, 0), (0, 1), (1, -1), (2**32, 0)]:
        other = draw(sample_torch, logits, 1, counter + seed_step, counter * 2 + position_step)
        assert_counts_fit(base * 8 + other, torch.full((64,), 1 / 64))


def test_noise_tail_is_fine_enough_for_a_large_vocabulary():
    noise = gumbel_noise(torch.arange(24), torch.zeros(24), 150_000)
    assert noise.isfinite().all()
    largest = noise.flatten().topk(200).values
    # 24-bit uniforms would put every one of these on a multiple of 2**-24.
    steps = (-largest.double()).exp() * 2**24
    assert 0.2 < (steps - steps.round()).abs().mean() < 0.3
    assert largest[-1] == pytest.approx(math.log(noise.numel() / 200), abs=0.25)


@triton.jit
def noise_kernel(seed, position, out, TILE: tl.constexpr):
    ids = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(out + ids, gumbel(tl.load(seed), tl.load(position), ids))


def test_kernel_noise_equals_the_references(device):
    seed, position = torch.tensor([2**63 - 1], device=device), torch.tensor([1_000_003], device=device).int()
    noise = torch.empty(1, 2**17, device=device)
    noise_kernel[(16,)](seed, position, noise, TILE=2**13)
    torch.testing.assert_close(noise, gumbel_noise(seed, position, 2**17), atol=5e-6, rtol=0)


@pytest.mark.parametrize("vocab", [1, 515, 4099, pytest.param(151_936, marks=pytest.mark.gpu)])
def test_kernel_matches_reference_alone_and_in_a_batch(device, vocab):
    logits = random_logits(6, vocab, device)
    settings = [0, 0.3, 1, 1, 1.7, 50], [0, 1, 2**63 - 1, 2**40, 5, 5], [0, 7, 9, 2**20, 3, 4]
    expected = draw(sample_torch, logits, *settings).tolist()
    assert draw(sample_triton, logits, *settings).tolist() == expected
    for sample in (sample_torch, sample_triton):
        assert [draw(sample, row[None], *own).item() for row, *own in zip(logits, *settings, strict=True)] == expected


@both_forms
def test_greedy_takes_the_lowest_of_tied_ids(device, sample):
    logits = torch.full((3, 4200), -5.0, device=device)
    logits[0, [4100, 2050, 2049]] = 3
    logits[1, [4199, 17]] = torch.tensor([0.0, -0.0], device=device)
    assert draw(sample, logits, 0, seeds=9).tolist() == [2049, 17, 0]


@both_forms
def test_tiny_temperatures_are_greedy(device, sample):
    logits = random_logits(3, 3000, device) * 100
    assert draw(sample, logits, [1e-45, 1e-38, 1e-10]).tolist() == logits.argmax(1).tolist()


@both_forms
@pytest.mark.parametrize("temperature", [0, 1, 3e38])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_nan_and_dropped_tokens_are_never_preferred(device, sample, temperature):
    logits = torch.tensor([[math.nan], [-math.inf]], device=device).repeat(2, 2100)
    logits[2:, 2077] = -30
    assert draw(sample, logits, temperature).tolist() == [0, 0, 2077, 2077]


def truncated(logits, temperature, top_k, top_p):
    columns = zip((temperature, top_k, top_p), (torch.float32, torch.int32, torch.float32), strict=True)
    return truncate(logits, *(torch.tensor(values, dtype=dtype, device=logits.device) for values, dtype in columns))


def test_truncation_matches_transformers(device):
    rows = [(t, k, p) for t in (0.5, 1.0, 2.0) for k in (0, 1, 7, 300, 10_000) for p in (1.0, 0.95, 0.5, 1e-6)]
    logits = random_logits(len(rows), 300, device)
    original = logits.clone()
    actual = truncated(logits, *zip(*rows, strict=True))
    assert torch.equal(logits, original)
    for row, result, (temperature, top_k, top_p) in zip(logits, actual, rows, strict=True):
        scores = TopKLogitsWarper(top_k or 300)(None, row[None] / temperature)
        scores = TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores
        assert torch.equal(result, row.where(scores[0].isfinite(), -math.inf))


def test_truncation_keeps_the_best_token_and_ties_at_k(device):
    logits = torch.tensor([1.0, 5, 2, 2, math.nan, -90], device=device).repeat(4, 1)
    kept = truncated(logits, [0, 1e-45, 1, 1], [0, 0, 2, 0], [0.9, 0, 1, 1]).isfinite()
    assert [row.nonzero().flatten().tolist() for row in kept] == [[1], [1], [1, 2, 3], [0, 1, 2, 3, 5]]


@pytest.mark.gpu
def test_sampling_replays_in_a_cuda_graph(device):
    logits, temperature = random_logits(4, 50_000, device), torch.ones(4, device=device)
    seeds, positions = torch.arange(4, device=device), torch.zeros(4, dtype=torch.int32, device=device)

    def step(sample):
        return sample(logits, temperature, seeds, positions)

    step(sample_triton)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = step(sample_triton)
    positions += 1
    graph.replay()
    assert torch.equal(tokens, step(sample_torch))
