"""The requests and replies in tests/data/cases, through every API. Each stands for a kind of fault in other servers."""

import json
import re

import pytest

from tests.api.agents import will_say
from tests.api.chat_apis import ask, every_api, streamed_and_whole
from tests.chat.folders import CASES

FILES = CASES / "requests.jsonl", CASES / "replies.jsonl"
ALL = [json.loads(line) for file in FILES for line in file.read_bytes().splitlines()]


@every_api
@streamed_and_whole
@pytest.mark.parametrize("case", ALL, ids=lambda case: case["name"])
def test_a_case_from_the_field(case_server, case, api, stream):
    server, output = case_server(case["format"]), case.get("output", "Bowline.")
    will_say(server, output)
    question = {"messages": [{"role": "user", "content": "Go."}], "tools": case.get("tools", [])}
    body = case.get("body") or question | case.get("request", {})
    if case.get("cut"):
        body |= {"max_tokens": len(server.tokenizer.encode(output, add_special_tokens=False))}
    answer = ask(server, api, body, stream)
    content, reasoning = "".join(answer.content).strip(), "".join(answer.reasoning).strip()
    tokens = server.backend.generations[0].prompt
    prompt = server.tokenizer.decode(tokens)
    for check, expected in case["expect"].items():
        match check:
            case "content":
                assert content == expected
            case "reasoning":
                assert reasoning == expected
            case "finish_reason":
                assert answer.finish_reason == expected
            case "tool_calls":  # as text, since True == 1
                assert repr(answer.tool_calls) == repr(expected)
            case "arguments_one_of":
                (call,) = answer.tool_calls
                assert repr(call["arguments"]) in map(repr, expected)
            case "content_matches":
                assert re.fullmatch(expected, content, re.DOTALL)
            case "argument_chunks_at_least":
                assert len(answer.calls[0][1]) >= (expected if stream else 1)
            case "content_chunks_at_least":
                assert len(answer.content) >= (expected if stream else 1)
            case "reasoning_tokens_at_most":
                assert 0 < len(reasoning.encode()) <= expected
            case "usage_reasoning_tokens":
                assert expected[0] <= answer.reasoning_tokens <= expected[1]
            case "same_prompt_as":
                ask(server, api, expected, stream)
                assert server.backend.generations[1].prompt == tokens
            case "prompt_holds":
                assert [prompt.count(text) for text in expected] == [1] * len(expected)
            case "prompt_matches":
                assert re.search(expected, prompt)
            case "prompt_ends_with":
                assert prompt.endswith(expected)
            case "prompt_token_counts":
                assert {tag: tokens.count(server.tokenizer.pipeline.token_to_id(tag)) for tag in expected} == expected
            case _:
                pytest.fail(f"unknown check {check}")
