import gc
import json
import tracemalloc
from unittest.mock import ANY

import msgspec
import pytest

from baton.router.api.choice import Choice
from baton.router.generation import Generation
from baton.sampling import Sampling
from tests.api.scripted import HANG, MODEL, SERVED, events, serve, wait_until
from tests.chat.folders import TINY

REPORT = msgspec.to_builtins(SERVED)


def complete(server, **body):
    response = server.http.post("/v1/completions", json={"prompt": [5, 6, 7], **body})
    assert response.status_code == 200, response.text
    return events(response) if body.get("stream") else response.json()


def test_streamed_choices_keep_their_own_text_under_any_model_name():
    with serve(TINY, 512, model_name='odd"') as server:
        server.backend.script = lambda generation: range(generation.prompt[0], 400)
        body = {"prompt": [[100], [200]], "max_tokens": 4}
        chunks, whole = complete(server, stream=True, **body), complete(server, **body)
    texts = ["", ""]
    for chunk in chunks:
        assert chunk["model"] == 'odd"'
        texts[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert texts == [choice["text"] for choice in whole["choices"]] and texts[0] != texts[1]


def test_a_running_stream_keeps_its_prompt_in_four_bytes_a_token_and_not_its_body(server):
    server.backend.max_length, server.backend.script = 1 << 20, [100, HANG]
    body = json.dumps({"prompt": [300] * 100_000, "stream": True}).encode()
    tracemalloc.start()
    try:
        with server.http.stream("POST", "/v1/completions", content=body) as response:
            next(lines := response.iter_lines())
            snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*/tests/*")])
            lines.close()
    finally:
        tracemalloc.stop()
    assert [trace.size // 100_000 for trace in snapshot.traces if trace.size > 300_000] == [4]


def test_a_finished_stream_lets_go_of_its_prompt_without_a_collection(server):
    gc.collect()
    gc.disable()
    try:
        complete(server, stream=True, prompt=[77, 78])
        wait_until(
            lambda: [77, 78] not in ([*each.generation.prompt] for each in gc.get_objects() if type(each) is Choice)
        )
    finally:
        gc.enable()


def test_the_sdk_gets_text_usage_and_the_report(server):
    server.backend.script = [*server.tokenizer.encode(" world 🙂"), 2]
    completion = server.sdk.completions.create(model=MODEL, prompt="Hello")
    assert (completion.choices[0].text, completion.choices[0].finish_reason) == (" world 🙂", "stop")
    count = len(server.backend.script)
    assert completion.usage.to_dict() == {
        "prompt_tokens": 1,
        "completion_tokens": count,
        "total_tokens": 1 + count,
        "prompt_tokens_details": {"cached_tokens": 1},
    }
    assert completion.baton == REPORT
    (generation,) = server.backend.generations
    assert generation.prompt == server.tokenizer.encode("Hello")
    assert generation.sampling == Sampling(
        max_tokens=16, temperature=1.0, seed=generation.sampling.seed, stop_token_ids=(2,)
    )


def test_options_reach_the_backend(server):
    options = {"temperature": 0.5, "top_p": 0.9, "top_k": 40, "seed": 11, "min_p": 0.1, "min_tokens": 2}
    options |= {"presence_penalty": 0.5, "frequency_penalty": -0.5, "repetition_penalty": 1.2}
    complete(
        server,
        **options,
        max_completion_tokens=3,
        stop_token_ids=[9],
        ignore_eos=True,
        logprobs=2,
        cache_salt="s",
        logit_bias={"7": -100, "5": 2.5},
    )
    expected = Sampling(**options, max_tokens=3, stop_token_ids=(9,), top_logprobs=2, logit_bias=((5, 2.5), (7, -100)))
    assert server.backend.generations == [Generation([5, 6, 7], expected, "s", request_id=ANY)]


def test_stop_strings_wait_for_min_tokens(server):
    server.backend.script = server.tokenizer.encode(" a b a c a")
    assert complete(server, stop=" a", min_tokens=2)["choices"][0]["text"] == " a b"
    assert complete(server, stop=" a", min_tokens=3)["choices"][0]["text"] == " a b a c"


def test_null_and_neutral_values_change_nothing(server):
    neutral = {"frequency_penalty": 0.0, "logit_bias": {}, "echo": False, "top_k": -1, "stop": "", "best_of": 1}
    nulls = dict.fromkeys(["temperature", "n", "logprobs", "stream", "stream_options", "suffix", "model", "future"])
    complete(server, seed=1)
    complete(server, seed=1, user="u", **neutral, **nulls)
    assert server.backend.generations[0].sampling == server.backend.generations[1].sampling


def test_the_default_length_shrinks_to_the_room_left(server):
    assert complete(server, prompt=[5] * 255)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("tokens_per_update", [1, 3, 100])
@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stop_string_across_tokens_ends_the_request(server, tokens_per_update, include_usage):
    kept = server.tokenizer.encode("One 🙂 the cat, the end")
    server.backend.script = [*kept, *range(100, 200), HANG]
    server.backend.tokens_per_update = tokens_per_update
    body = {"stop": ["zzz", "e en"], "max_tokens": 200, "return_token_ids": True, "logprobs": 0}
    whole = complete(server, **body)
    assert server.backend.running == 0
    chunks = complete(server, **body, stream=True, stream_options={"include_usage": include_usage})
    streamed = [choice for chunk in chunks for choice in chunk["choices"]]
    for choices in whole["choices"], streamed:
        assert "".join(choice["text"] for choice in choices) == "One 🙂 the cat, th"
        assert [token for choice in choices for token in choice["token_ids"]] == kept
        assert sum(len(choice["logprobs"]["tokens"]) for choice in choices) == len(kept)
        assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert [chunk.get("baton") for chunk in chunks] == [None] * (len(chunks) - 1) + [REPORT]
    assert whole["usage"]["completion_tokens"] == len(kept)
    assert chunks[-1].get("usage") == (whole["usage"] if include_usage else None)


def test_withheld_text_is_released_at_the_token_limit(server):
    server.backend.script = server.tokenizer.encode("to the")
    chunks = complete(
        server, stop="the end", max_tokens=2, stream=True, stream_options={"continuous_usage_stats": True}
    )
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "to the"
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2]


@pytest.mark.parametrize("token", [2, 100])
def test_a_first_token_that_stops_is_counted_but_not_shown(server, token):
    server.backend.script = [token]
    body = complete(server, stop_token_ids=[100], return_token_ids=True)
    assert body["choices"] == [
        {"index": 0, "text": "", "logprobs": None, "finish_reason": "stop", "token_ids": [token]}
    ]
    assert body["usage"]["completion_tokens"] == 1


def test_choices_of_several_prompts_keep_their_indices(server):
    def script(generation):
        return [generation.prompt[0], *[100] * (generation.sampling.seed % 7), 2]

    server.backend.script = script
    body = {"prompt": [[50, 51], "Hello"], "n": 3, "seed": 4, "return_token_ids": True}
    whole = complete(server, **body)
    expected = [script(generation) for generation in server.backend.generations]
    assert [tokens[0] for tokens in expected] == [50] * 3 + server.tokenizer.encode("Hello") * 3
    assert [(choice["index"], choice["token_ids"]) for choice in whole["choices"]] == list(enumerate(expected))
    assert whole["usage"]["prompt_tokens"] == 3
    assert whole["usage"]["completion_tokens"] == sum(map(len, expected))
    streamed = [[] for _ in expected]
    for chunk in complete(server, **body, stream=True):
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["token_ids"]
    assert streamed == expected


def test_seeds_differ_by_choice_repeat_when_given_and_fit_63_bits(server):
    def seeds(**body):
        server.backend.generations.clear()
        complete(server, n=2, max_tokens=1, **body)
        return [generation.sampling.seed for generation in server.backend.generations]

    given = (0, 1, -1, -(2**63), 2**64 - 2, 2**63 - 1)
    seen = [seed for value in (*given, None, None) for seed in seeds(seed=value)]
    assert len(set(seen)) == len(seen)
    assert all(0 <= seed < 2**63 for seed in seen)
    assert [seed for value in given for seed in seeds(seed=value)] == seen[:12]


def test_logprobs(server):
    tokens = server.backend.script = server.tokenizer.encode(" a cat🙂")
    logprobs = server.sdk.completions.create(model=MODEL, prompt="x", max_tokens=3, logprobs=2).choices[0].logprobs
    assert logprobs.tokens[:2] == [" a", " cat"]
    assert logprobs.tokens[2].startswith("bytes:\\xf0\\x9f")
    assert logprobs.token_logprobs == [-token / 1024 for token in tokens[:3]]
    assert logprobs.text_offset == [0, 2, 6]
    assert logprobs.top_logprobs[0] == {"8": 0, "9": -1, " a": -tokens[0] / 1024}
    by_id = complete(server, max_tokens=1, logprobs=1, return_tokens_as_token_ids=True)["choices"][0]["logprobs"]
    assert by_id["top_logprobs"] == [{"token_id:40": 0, f"token_id:{tokens[0]}": -tokens[0] / 1024}]


def test_a_million_token_prompt_fits(server):
    server.backend.max_length = 2**20 + 1
    assert complete(server, prompt=[49151] * 2**20)["usage"]["prompt_tokens"] == 2**20


def test_a_model_without_a_tokenizer_serves_token_ids_only(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v41", "eos_token_id": 102}')
    with serve(tmp_path, 512) as server:
        (choice,) = complete(server, return_token_ids=True, logprobs=0)["choices"]
        assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("", [100, 101, 102], "stop")
        assert choice["logprobs"]["tokens"] == ["token_id:100", "token_id:101", "token_id:102"]
        for path, body, field in [
            ("/v1/completions", {"prompt": "text"}, "prompt"),
            ("/v1/completions", {"prompt": [1], "stop": "x"}, "stop"),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "hi"}]}, "messages"),
            ("/detokenize", {"tokens": [1]}, "tokens"),
        ]:
            response = server.http.post(path, json=body)
            assert response.status_code == 400
            assert response.json()["error"]["message"].startswith(f"{field}: this model has no tokenizer.json")
