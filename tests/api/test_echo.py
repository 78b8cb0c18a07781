import pytest

from tests.api.scripted import events


def complete(server, **body):
    return server.http.post("/v1/completions", json={"echo": True} | body)


@pytest.mark.parametrize("as_ids", [False, True])
def test_the_prompt_leads_the_text_and_the_logprobs(server, as_ids):
    text = "<|im_start|>One é two"
    tokens = server.tokenizer.encode(text)
    server.backend.script = reply = server.tokenizer.encode(" three four")
    options = {"prompt": tokens if as_ids else text, "max_tokens": 2, "logprobs": 1}
    (choice,) = complete(server, **options).json()["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"] == "".join(logprobs["tokens"]) == f"{text} three four"
    assert logprobs["token_logprobs"] == [None, *(-token / 1024 for token in tokens[1:] + reply)]
    assert logprobs["top_logprobs"][:2] == [None, {"8": 0, "One": -tokens[1] / 1024}]
    assert logprobs["text_offset"] == [len("".join(logprobs["tokens"][:end])) for end in range(len(tokens) + 2)]

    chunks = [event["choices"][0] for event in events(complete(server, stream=True, **options))]
    assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
    assert {key: [item for chunk in chunks for item in chunk["logprobs"][key]] for key in logprobs} == logprobs

    over_grpc = server.grpc.generate(options["prompt"], echo=True, max_tokens=2, top_logprobs=1)
    assert (over_grpc.text, over_grpc.prompt_token_ids) == (choice["text"], tokens)
    entries = [*over_grpc.prompt_logprobs, *over_grpc.logprobs]
    assert [entry.chosen.logprob for entry in entries] == logprobs["token_logprobs"][1:]


def test_scoring_alone_drops_the_sampled_token(server):
    answer = complete(server, prompt=[[5, 6, 7], [8]], max_tokens=0, logprobs=0).json()
    scores = [(choice["logprobs"]["token_logprobs"], choice["finish_reason"]) for choice in answer["choices"]]
    assert scores == [([None, -6 / 1024, -7 / 1024], "length"), ([None], "length")]
    assert answer["usage"]["completion_tokens"] == 0
    assert [(each.sampling.max_tokens, each.sampling.prompt_logprobs) for each in server.backend.generations] == [
        (1, 0)
    ] * 2


def test_an_echo_without_logprobs_asks_for_none_and_is_not_searched_for_stops(server):
    server.backend.script = server.tokenizer.encode(" b a c")
    assert complete(server, prompt="a a", stop=" a").json()["choices"][0]["text"] == "a a b"
    assert server.backend.generations[0].sampling.prompt_logprobs is None
