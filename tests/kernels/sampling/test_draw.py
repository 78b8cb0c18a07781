import math
import random
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
import torch

from baton.kernels.sampling import SamplingTables
from baton.kernels.sampling.reference import draw_torch, gumbel_noise
from baton.sampling import Sampling

both_forms = pytest.mark.parametrize("draw", [draw_torch], ids=["torch"])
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
    count = 100 if thorough or draw is draw_torch else 3
    requests = [random_request(vocab + seed, vocab) for seed in range(count)]
    check(draw, [None, *requests[:1], None, *requests[1:], None], device)
