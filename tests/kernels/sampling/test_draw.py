import math
import random
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
import torch

from baton.kernels.sampling import SamplingTables
from baton.kernels.sampling.reference import draw_torch, gumbel_noise
from baton.kernels.sampling.triton_kernel import draw_triton
from baton.sampling import Sampling

both_forms = pytest.mark.parametrize("draw", [draw_torch, draw_triton], ids=["torch", "triton"])
UNTOUCHED = -7


class Request(NamedTuple):
    sampling: Sampling
    logits: np.ndarray  # [1 + drafts, V]
    prompt: tuple
    reply: tuple
    drafts: tuple
    allowed: np.ndarray | None  # bool, in the shape of the logits


def request(logits, prompt=(0,), reply=(), drafts=(), allowed=None, **settings):
    sampling = Sampling(max_tokens=99, grammar="" if allowed is None else "grammar", **settings)
    logits = np.atleast_2d(np.asarray(logits, np.float32))
    return Request(sampling, logits, tuple(prompt), tuple(reply), tuple(drafts), allowed)


def defined_token(request, depth):
    """The token by the options' definitions, with a plain sort."""
    sampling, logits = request.sampling, request.logits[depth].copy()
    vocab, reply = len(logits), request.reply + request.drafts[:depth]
    for token in {token for token in request.prompt + reply if token < vocab}:
        value, penalty = logits[token], np.float32(sampling.repetition_penalty)
        logits[token] = value / penalty if value > 0 else value * penalty
    added = Counter(dict(sampling.logit_bias))
    for token, count in Counter(token for token in reply if token < vocab).items():
        added[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
    logits[list(added)] += np.float32(list(added.values()))
    if len(reply) < sampling.min_tokens:
        logits[list(sampling.stop_token_ids)] = -math.inf
    if request.allowed is not None:
        logits[~request.allowed[depth]] = -math.inf
    logits = np.where(np.isnan(logits), -math.inf, logits).astype(np.float64)
    ranked = np.argsort(-logits, kind="stable")
    if sampling.temperature == 0 or np.isinf(logits[ranked[0]]):
        return int(ranked[0])
    if 0 < sampling.top_k < vocab:
        ranked = ranked[logits[ranked] >= logits[ranked[sampling.top_k - 1]]]
    tempered = (logits[ranked] - logits[ranked[0]]) / sampling.temperature
    weights = np.exp(tempered)
    stays = weights >= sampling.min_p
    if sampling.top_p < 1:
        stays[1:] &= weights.cumsum()[:-1] < sampling.top_p * weights.sum()
    position = len(request.prompt) + len(reply)
    noise = gumbel_noise(torch.tensor([sampling.seed]), torch.tensor([position]), vocab)[0].numpy()
    return int(ranked[stays][(tempered + noise[ranked])[stays].argmax()])


def defined_results(request):
    tokens = [defined_token(request, depth) for depth in range(len(request.logits))]
    return [[token, int(list(request.drafts[:depth]) == tokens[:depth])] for depth, token in enumerate(tokens)]


class Step:
    """The operands of `draw`. None among the requests is padding, and whatever must not be read is poisoned."""

    def __init__(self, requests, device):
        vocab = next(each for each in requests if each).logits.shape[1]
        self.tables = SamplingTables(len(requests), vocab, device)
        self.tables.usage.fill_(-1)
        self.tables.bias.fill_(math.nan)
        self.rows = range(len(requests), 0, -1)
        new, outputs, logits, masks = [], [], [], []
        for row, each in zip(self.rows, requests, strict=True):
            if each is None:
                outputs.append([0, 2**30, 5, 0, 3])
                logits.append(np.full((1, vocab), math.nan, np.float32))
            else:
                tokens = each.prompt + each.reply
                new.append((row, each.sampling, tokens, len(each.prompt)))
                for depth, token in enumerate(tokens[-1:] + each.drafts):
                    outputs.append([0, token, len(tokens) - 1 + depth, row, depth])
                logits.append(each.logits)
            allowed = np.zeros_like(logits[-1], bool) if each is None or each.allowed is None else each.allowed
            masks.append(np.packbits(np.pad(allowed, [(0, 0), (0, -vocab % 32)]), 1, "little").view(np.int32))
        self.tables.start(new)
        self.outputs = torch.tensor(outputs, dtype=torch.int32, device=device)[:, 1:]  # strided and unaligned
        self.logits, self.masks = (torch.from_numpy(np.concatenate(each)).to(device) for each in (logits, masks))
        self.newest = torch.full((len(requests) + 1, 2), UNTOUCHED, dtype=torch.int32, device=device)

    def run(self, draw):
        return draw(self.logits, self.outputs, self.tables, self.masks, self.newest)


def check(draw, requests, device):
    """Compares a step with the definitions, and returns its results."""
    step = Step(requests, device)
    logits = step.logits.clone()
    expected, newest = [], [[UNTOUCHED] * 2] * len(step.newest)
    for row, each in zip(step.rows, requests, strict=True):
        results = defined_results(each) if each else [[0, 0]]
        expected += results
        if kept := [token for token, is_kept in results if is_kept]:
            newest[row] = [kept[-1], len(each.prompt) + len(each.reply) + len(kept) - 1]
    assert step.run(draw).tolist() == expected
    assert step.newest.tolist() == newest
    assert torch.equal(step.logits.view(torch.int32), logits.view(torch.int32))
    return expected


def tied_logits(seed, *shape, spread=2.0):
    """Multiples of 1/8, so that many are equal, as a bfloat16 head's are."""
    return (np.random.default_rng(seed).normal(0, spread, shape) * 8).round().astype(np.float32) / 8


def random_request(seed, vocab):
    """Any mix of options. Most drafts are right, so that deep outputs are kept too."""
    rng = random.Random(seed)
    outputs = rng.choice([1, 1, 2, 4])
    logits = tied_logits(seed, 1, vocab, spread=rng.choice([0.2, 3])).repeat(outputs, 0) + rng.choice([0, -30])
    likely = np.argsort(-logits[0])[:6].tolist()
    options = {
        "temperature": [0, 0.25, 0.7, 1, 1.6],
        "top_k": [0, 0, 3, 40],
        "top_p": [1, 1, 0.93, 0.31],
        "min_p": [0, 0, 0.2],
        "repetition_penalty": [1, 1, 1.3, 0.5],
        "presence_penalty": [0, 0, 0.5],
        "frequency_penalty": [0, 0, 0.75, -0.25],
        "logit_bias": [(), (), ((likely[0], -100.0), (vocab - 1, 4.5))],
        "min_tokens": [0, 4],
        "stop_token_ids": [(), tuple(likely[:2])],
        "allowed": [None, None, np.random.default_rng(seed).random(logits.shape) < 0.5],
    }
    settings = {name: rng.choice(values) for name, values in options.items()}
    prompt, reply = [*rng.choices(likely, k=2), vocab + 12345], rng.choices(likely, k=rng.randrange(5))
    made = request(logits, prompt, reply, seed=rng.getrandbits(63), **settings)
    for depth in range(outputs - 1):
        draft = defined_token(made, depth) if rng.random() < 0.7 else rng.choice(likely)
        made = made._replace(drafts=(*made.drafts, draft))
    return made


@both_forms
@pytest.mark.parametrize("vocab", [1, 77, 4133, pytest.param(129_280, marks=pytest.mark.gpu)])
def test_any_mix_of_options_follows_the_definitions(device, thorough, draw, vocab):
    count = 100 if device.type == "cuda" or draw is draw_torch else 30 if thorough else 4
    requests = [random_request(vocab + seed, vocab) for seed in range(count)]
    check(draw, [None, *requests[:1], None, *requests[1:], None], device)


@both_forms
@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 1},
        {"top_k": 7},
        {"top_k": 50, "top_p": 0.7},
        {"top_k": 700, "top_p": 0.97},
        {"top_k": 8000, "top_p": 0.5},  # more tokens than there are groups
        {"top_k": 2**40},
        {"top_p": 0.02},
        {"top_p": 1e-30},
        {"top_p": 0.6, "min_p": 0.9},
        {"min_p": 1},
    ],
    ids=str,
)
def test_truncation_follows_the_definitions(device, thorough, draw, settings):
    """The heat makes every kept token likely, so that a wrong bound changes the draw."""
    vocab = 9001 if thorough or settings.get("top_k") == 8000 else 1500  # 9001 takes several chunks of groups
    vocab = 248_320 if device.type == "cuda" else vocab
    rows = [
        tied_logits(seed, vocab) if seed % 2 else np.random.default_rng(seed).normal(-3, 1, vocab)
        for seed in range(24 if device.type == "cuda" or draw is draw_torch else 2)
    ]
    check(draw, [request(row, temperature=8, seed=seed, **settings) for seed, row in enumerate(rows)], device)


@both_forms
@pytest.mark.parametrize("top_p", [1e-30, 0.0107, 0.41])
def test_top_p_keeps_the_lowest_ids_among_equal_logits(device, draw, top_p):
    vocab, count = (129_280, 24) if device.type == "cuda" else (2100, 2)
    requests = [request(np.zeros(vocab), temperature=1, top_p=top_p, top_k=5, seed=seed) for seed in range(count)]
    assert all(token < top_p * vocab for token, _ in check(draw, requests, device))


@both_forms
def test_a_seed_gives_the_tokens_that_earlier_releases_gave(device, draw):
    logits = np.arange(4133) * 37 % 101 / 32
    cases = [(0.3, 0, 1), (0.7, 7, 5), (1, 2**40, 300), (1.6, 2**63 - 1, 70_000)]
    requests = [request(logits, [0] * position, temperature=heat, seed=seed) for heat, seed, position in cases]
    assert Step(requests, device).run(draw)[:, 0].tolist() == [1070, 1029, 1336, 1023]


def seeds_that_favour(token, vocab):
    """Seeds whose noise at position 1 is largest for `token`."""
    noise = gumbel_noise(torch.arange(2000), torch.ones(2000), vocab)
    return (noise.argmax(1) == token).nonzero().flatten().tolist()


@both_forms
@pytest.mark.parametrize(
    ("settings", "last_kept", "first_dropped"),
    [
        ({"top_k": 2}, 69, 3),  # all three that tie for second place stay
        ({"top_k": 5}, 3, 0),
        ({"top_k": 4, "top_p": 0.75}, 40, 69),  # the mass above token 69 reaches 3/4 exactly; lower ids rank first
    ],
    ids=str,
)
def test_the_bound_falls_between_the_right_two_tokens(device, draw, settings, last_kept, first_dropped):
    logits = np.full(70, -2e-9)  # too small to change a mass, so noise alone decides among kept tokens
    logits[[50, 5, 40, 69, 3, 0]] = 1e-9, 0.0, -0.0, 0.0, -1e-9, -1.5e-9
    seeds = [seeds_that_favour(token, 70)[0] for token in (last_kept, first_dropped)]
    results = check(draw, [request(logits, temperature=1e9, seed=seed, **settings) for seed in seeds], device)
    assert results[0][0] == last_kept
    assert results[1][0] != first_dropped


@both_forms
def test_top_p_is_a_share_of_the_tail_too(device, draw):
    logits = np.float32([3e-9, 2e-9, 1e-9] + [0] * 67)  # equal masses, of which 0.02 is 1.4 tokens
    seeds = [seeds_that_favour(token, 70)[0] for token in (1, 2)]
    results = check(draw, [request(logits, temperature=1e9, top_p=0.02, seed=seed) for seed in seeds], device)
    assert results[0][0] == 1
    assert results[1][0] != 2


@both_forms
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for infinities
def test_the_token_is_valid_whatever_the_logits_hold(device, draw):
    logits = np.float32([[math.nan], [-math.inf], [math.nan], [1], [1]]).repeat(70, 1)
    logits[2, [9, 66]] = -math.inf, -3e38
    logits[3, [41, 68]] = math.inf
    allowed = [None] * 4 + [np.zeros((1, 70), bool)]
    options = [{}, {"temperature": 1, "top_k": 5, "top_p": 0.5, "min_p": 0.1}]
    requests = [
        request(row, allowed=mask, **each) for each in options for row, mask in zip(logits, allowed, strict=True)
    ]
    assert [token for token, _ in check(draw, requests, device)] == [0, 0, 66, 41, 0] * 2


@both_forms
def test_drafts_count_towards_penalties_and_the_minimum_length(device, draw):
    logits = np.tile(np.float32([9, 5, 4.5, 3.25]), (8, 1))
    settings = {"frequency_penalty": 1, "min_tokens": 7, "stop_token_ids": (0,), "prompt": [3], "reply": [1]}
    right = request(logits, drafts=[2, 1, 2, 3, 1, 2, 0], **settings)
    # The second draft is an image's id. The third equals the token drawn before it, but follows a wrong one.
    wrong = request(logits[:4], drafts=[2, 2**30, 1], **settings)
    results = check(draw, [right, wrong], device)
    assert results[:8] == [[token, 1] for token in (2, 1, 2, 3, 1, 2, 0, 0)]
    assert results[8:] == [[2, 1], [1, 1], [1, 0], [2, 0]]


@both_forms
def test_only_kept_tokens_are_counted_for_the_next_step(device, draw):
    logits = np.tile(np.float32([1, 8, 5.5, 0]), (4, 1))
    step = Step([request(logits, drafts=[1, 3, 1], frequency_penalty=1)], device)
    assert step.run(draw).tolist() == [[1, 1], [1, 1], [1, 0], [1, 0]]
    step.logits, step.outputs = step.logits[:1], step.outputs[:1]
    assert [step.run(draw)[0, 0].item() for _ in range(2)] == [1, 2]  # 8 - 2 beats 5.5, and 8 - 3 does not


@both_forms
def test_a_row_forgets_its_previous_request(device, draw):
    penalties = {"repetition_penalty": 9, "logit_bias": ((1, -9.0),), "min_tokens": 5, "stop_token_ids": (1,)}
    step = Step([request([1, 3, 2], prompt=[1], reply=[1], **penalties)], device)
    assert step.run(draw)[0, 0] == 2
    for sampling in (Sampling(max_tokens=9), Sampling(max_tokens=9, repetition_penalty=9, min_tokens=5)):
        step.tables.start([(1, sampling, [0, 0], 2)])
        assert step.run(draw)[0, 0] == 1


@both_forms
def test_a_sequence_draws_the_same_alone_and_among_others(device, draw):
    vocab, count = (129_280, 40) if device.type == "cuda" else (300, 3)
    requests = [random_request(seed, vocab) for seed in range(count)]
    alone = [result for each in requests for result in Step([each], device).run(draw).tolist()]
    assert Step(requests, device).run(draw).tolist() == alone


@both_forms
def test_a_step_of_padding_alone_changes_nothing(device, draw):
    step = Step([request([1, 2])], device)
    step.outputs[:, 2] = 0
    assert step.run(draw).tolist() == [[0, 0]]
    assert (step.newest == UNTOUCHED).all()


@pytest.mark.gpu
def test_one_cuda_graph_serves_every_mix_of_options(device):
    requests = [random_request(seed, 50_001) for seed in range(40)]
    mixed, step = Step(requests, device), Step(requests, device)
    step.tables.start([(row, Sampling(max_tokens=1), [0], 1) for row in step.rows])
    step.run(draw_triton)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step.run(draw_triton)
    new = [(row, r.sampling, r.prompt + r.reply, len(r.prompt)) for row, r in zip(step.rows, requests, strict=True)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        step.tables.start(new)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for _ in range(2):  # the second replay sees the first's counts
        graph.replay()
        assert torch.equal(results, mixed.run(draw_torch))
        assert torch.equal(step.newest, mixed.newest)
