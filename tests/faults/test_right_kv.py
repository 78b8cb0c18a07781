import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.dense_checkpoints import write_dense


def test_lengths_around_every_boundary_by_both_routes_cold_warm_and_batched(lab, new_prompt):
    prompts = [new_prompt(length) for length in (1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129)]
    for warm in (False, True):
        for prompt, completion in zip(prompts, lab.complete_all(prompts), strict=True):
            served, cached = (
                lab.check(prompt, completion),
                completion["usage"]["prompt_tokens_details"]["cached_tokens"],
            )
            assert served["route"] == ("remote" if len(prompt) - cached > 32 else "local")  # 32 itself is local
            assert served["uncached_tokens"] == len(prompt) - cached
            assert cached in ((0, (len(prompt) - 1) // 16 * 16) if warm else (0,))  # transferred is not cached


def test_requests_with_one_client_id_never_cross(lab, new_prompt):
    def complete(prompt):
        body = {"prompt": prompt, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        with lab.open("/v1/completions", body | {"max_tokens": 4}, {"x-request-id": "same"}) as answer:
            return json.load(answer)

    prompts = [new_prompt(100) for _ in range(48)]  # more than the pools hold, so blocks are evicted and reused
    with ThreadPoolExecutor(16) as pool:
        for prompt, completion in zip(prompts, pool.map(complete, prompts), strict=True):
            assert lab.check(prompt, completion, max_tokens=4)["transferred_bytes"]


def test_reuse_stops_at_an_edit_and_at_a_salt(lab, new_prompt):
    prompt = new_prompt(200)
    lab.check(prompt, cache_salt="a")
    assert lab.check([*prompt[:100], 2, *prompt[101:]], cache_salt="a")["uncached_tokens"] == 200 - 96
    before = lab.metric("baton_mispredicted_hits_total")
    for salt in ("b", ""):
        assert lab.check(prompt, cache_salt=salt)["uncached_tokens"] == 200
    assert lab.metric("baton_mispredicted_hits_total") == before


def test_workers_that_differ_are_refused_and_told_how(lab, tmp_path):
    other_weights = f"model.name={write_dense(tmp_path, 'llama', seed=1)}"
    strangers = {
        "tensor ": lab.start("prefill", other_weights),
        "model.dtype is bfloat16 here and float32 on": lab.start(
            "decode", "model.dtype=bfloat16", "model.block_tokens=32"
        ),
    }
    for difference, stranger in strangers.items():
        assert stranger.process.wait() == 1
        assert f"error: the router refused this worker: {difference}" in stranger.log
        lab.dismiss(stranger)
    assert "model.block_tokens is 32 here and 16 on" in stranger.log


@pytest.mark.parametrize("length", [20, 100], ids=["local", "remote"])
class TestBothRoutes:
    @pytest.fixture
    def same(self, lab, baseline, new_prompt, length):
        prompt = new_prompt(length)

        def compare(prompt=prompt, **options):
            salt = str(new_prompt(3))
            ours, theirs = (each.complete(prompt, cache_salt=salt, **options) for each in (lab, baseline))
            assert ours["baton"]["route"] == ("remote" if length > 32 and "echo" not in options else "local")
            assert ours["usage"] == theirs["usage"]
            for mine, expected in zip(ours["choices"], theirs["choices"], strict=True):
                logprobs, expected_logprobs = (each.pop("logprobs") or {} for each in (mine, expected))
                assert mine == expected
                assert logprobs.get("token_logprobs") == pytest.approx(
                    expected_logprobs.get("token_logprobs"), abs=1e-4
                )
            return ours["choices"][0]

        compare.prompt = prompt
        return compare

    def test_a_reply_that_ends_with_its_first_token(self, same):
        first = same(max_tokens=1, logprobs=2)
        assert (len(first["token_ids"]), first["finish_reason"]) == (1, "length")
        assert same(max_completion_tokens=1) == first
        assert same(stop_token_ids=first["token_ids"]) == first | {"text": "", "finish_reason": "stop"}
        assert same(logit_bias={"1": 100}, ignore_eos=False)["token_ids"] == [1]
        assert same(logit_bias={"40": 100}, stop=same(logit_bias={"40": 100}, max_tokens=1)["text"])["text"] == ""

    def test_choices_lists_and_every_sampling_option(self, same, new_prompt, length):
        same([new_prompt(length), new_prompt(length)], max_tokens=5)
        options = {"temperature": 1.2, "top_k": 40, "top_p": 0.9, "min_p": 0.02, "presence_penalty": 1, "seed": 2}
        same(n=3, logprobs=3, **options)
        same(logit_bias={"1": 100}, min_tokens=5, ignore_eos=False)
        same(echo=True, logprobs=1, max_tokens=3)
        same(response_format={"type": "json_object"}, ignore_eos=False, max_tokens=30)

    def test_streamed_text_equals_unstreamed(self, lab, new_prompt, length):
        """A random model's bytes split characters all the time."""
        prompt, options = new_prompt(length), {"max_tokens": 80, "temperature": 2, "seed": 1}
        text = lab.complete(prompt, **options)["choices"][0]["text"]
        stop = next(text[at : at + 6] for at in range(40, len(text)) if "\ufffd" not in text[at : at + 6])
        events = lab.send(prompt, stream=True, stop=stop, cache_salt="cold", **options).result()
        assert "".join(event["choices"][0]["text"] for event in events) == text[: text.index(stop)]

    def test_an_unsupported_option_is_refused(self, lab, new_prompt, length):
        assert lab.send(new_prompt(length), best_of=3).result(400)["error"]["param"] == "best_of"
