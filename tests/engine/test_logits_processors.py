"""Penalties, biases, grammars and prompt scores, against their definitions applied one token at a time."""

import json
import math
import random
import threading
from collections import Counter

import pytest
import torch
from llguidance import LLMatcher

from baton.chat.grammar import compile_grammar, grammar_tokenizer
from baton.chat.loading import load_model_text
from baton.kernels.sampling.reference import gumbel_noise
from baton.sampling import Sampling
from tests.support.dense_checkpoints import write_dense
from tests.support.direct import DirectRunner
from tests.support.families import EXACT, NGRAM
from tests.support.in_process import reply, start_cluster

PROMPTS = [random.Random(length).choices(range(3, 500), k=length) for length in (5, 40, 300)]
LIST = LLMatcher.grammar_from_json_schema(
    {"type": "array", "items": {"enum": ["tick", "tock"]}, "minItems": 9, "maxItems": 9}, {"whitespace_flexible": False}
)
CASES = {
    "penalties": {"presence_penalty": -1.5, "frequency_penalty": 0.25},
    "repetition": {"repetition_penalty": 0.4},
    "min_tokens": {"logit_bias": ((1, 50.0), (9, 6.0)), "min_tokens": 11, "stop_token_ids": (1,)},
    "min_p": {"temperature": 0.8, "min_p": 0.3, "logit_bias": ((9, 3.5),), "seed": 4},
    "grammar": {"grammar": LIST, "stop_token_ids": (1,), "temperature": 1, "top_k": 2, "seed": 1, "max_tokens": 90},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_dense(tmp_path_factory.mktemp("dense"), "llama")


@pytest.fixture(scope="module", params=["always_local", "always_remote"])
def cluster(request, folder):
    settings = [NGRAM, "speculation.shorten=false", f"policy.type={request.param}", "decode.step_tokens=100"]
    with start_cluster(f"model.name={folder}", *EXACT, *settings) as cluster:
        yield cluster


def by_definition(loaded, prompt, sampling):
    direct, tokens, step = DirectRunner(loaded.model, loaded.device, 1), [], prompt
    matcher = sampling.grammar and LLMatcher(grammar_tokenizer(load_model_text(loaded.folder), 512), sampling.grammar)
    while len(tokens) < sampling.max_tokens and not set(tokens) & set(sampling.stop_token_ids):
        logits = direct.step({0: step})[-1].cpu().clone()
        for token in {*prompt, *tokens}:
            logits[token] *= sampling.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        for token, count in Counter(tokens).items():
            logits[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
        for token, bias in sampling.logit_bias:
            logits[token] += bias
        if len(tokens) < sampling.min_tokens:
            logits[list(sampling.stop_token_ids)] = -math.inf
        if matcher:
            logits[torch.tensor(list(matcher.compute_logit_bias())) == 0] = -math.inf
        if sampling.temperature:
            logits /= sampling.temperature
            logits[logits < logits.topk(sampling.top_k or 512).values[-1]] = -math.inf
            logits[logits.softmax(0) < sampling.min_p * logits.softmax(0).max()] = -math.inf
            logits += gumbel_noise(torch.tensor([sampling.seed]), torch.tensor([len(prompt) + len(tokens)]), 512)[0]
        tokens += (step := [int(logits.argmax())])
        if matcher:
            matcher.consume_tokens(step)
    return tokens


@pytest.mark.parametrize("case", CASES)
def test_replies_follow_their_definition_with_drafts(cluster, case):
    sampling = Sampling(**{"max_tokens": 40} | CASES[case])
    plain = cluster.submit(PROMPTS[0], Sampling(max_tokens=40))  # shares their steps
    requests = cluster.generate(PROMPTS, sampling)
    cluster.run_until(lambda: plain.finish_reason)
    assert [reply(each) for each in requests] == [by_definition(cluster.loaded, each, sampling) for each in PROMPTS]
    assert reply(plain) == by_definition(cluster.loaded, PROMPTS[0], Sampling(max_tokens=40)) != reply(requests[0])
    assert any(each.served.acceptance_length > 1 for each in requests)
    if case == "grammar":
        decode = load_model_text(cluster.loaded.folder).tokenizer.decode
        assert all(len(json.loads(decode(reply(each)[:-1]))) == 9 for each in requests)
    cluster.assert_nothing_held()


def test_others_are_served_while_a_grammar_compiles(cluster, monkeypatch):
    started, release = threading.Event(), threading.Event()

    def compile_slowly(*arguments):
        started.set()
        assert release.wait(60)
        return compile_grammar(*arguments)

    monkeypatch.setattr("baton.engine.sampling.grammar_compiler.compile_grammar", compile_slowly)
    sampling = Sampling(**CASES["grammar"], grammar_id=17)
    held = cluster.submit(PROMPTS[0], sampling)
    cluster.run_until(started.is_set)
    (plain,) = cluster.generate(PROMPTS[1:2], Sampling(max_tokens=20))
    assert (len(reply(plain)), reply(held), held.error) == (20, [], None)
    release.set()
    cluster.run_until(lambda: "ended" in held.times)
    assert reply(held) == by_definition(cluster.loaded, PROMPTS[0], sampling)
    cluster.assert_nothing_held()


def test_a_grammar_that_cannot_be_followed_is_an_error_and_no_empty_success(cluster):
    (request,) = cluster.generate(PROMPTS[1:2], Sampling(max_tokens=9, grammar="start: missing", stop_token_ids=(1,)))
    assert "the grammar could not be followed" in str(request.error)
    assert not reply(request)
    cluster.assert_nothing_held()


def test_prompts_are_scored_whole_also_when_cached_chunked_and_preempted(cluster):
    cluster.generate(PROMPTS, Sampling(max_tokens=1))
    worker, preempted = cluster.workers["decode-0"], []

    def preempt_once():
        preempted.extend(cluster.preempt(worker, lambda each: not preempted and 150 < each.next_position < 300))

    requests = cluster.generate([*PROMPTS, [7]], Sampling(max_tokens=3, prompt_logprobs=2), preempt_once)
    assert preempted
    for prompt, request in zip(PROMPTS, requests, strict=False):
        expected = (
            DirectRunner(cluster.loaded.model, cluster.loaded.device, 1).step({0: prompt})[:-1].log_softmax(-1).cpu()
        )
        scores = request.unread.prompt_logprobs
        assert [each.chosen for each in scores] == pytest.approx(
            expected[range(len(expected)), prompt[1:]].tolist(), abs=1e-4
        )
        assert [each.top_ids for each in scores] == expected.topk(2).indices.tolist()
    assert (requests[-1].unread.prompt_logprobs, len(reply(requests[-1]))) == ([], 3)
    cluster.assert_nothing_held()
