"""Requests that users of other servers have reported as failing. Each stands for its kind."""

import json
import re
from pathlib import Path

import pytest

from tests.api.agents import will_say

CASES = [json.loads(line) for line in (Path(__file__).parents[1] / "data/cases/requests.jsonl").open(encoding="utf-8")]


def answer(server, body, stream):
    """The reply's content, reasoning, calls and finish reason."""
    request = {"model": "scripted", "messages": body["messages"], "extra_body": body}
    if stream:
        with server.sdk.chat.completions.stream(**request) as chunks:
            choice = chunks.until_done().current_completion_snapshot.choices[0]
    else:
        choice = server.sdk.chat.completions.create(**request).choices[0]
    functions = [call.function for call in choice.message.tool_calls or []]
    return {
        "content": (choice.message.content or "").strip(),
        "reasoning": getattr(choice.message, "reasoning_content", ""),
        "tool_calls": [{"name": each.name, "arguments": json.loads(each.arguments)} for each in functions],
        "finish_reason": choice.finish_reason,
    }


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_reported_request(case_server, case, stream):
    server = case_server(case["format"])
    will_say(server, case.get("output", "Bowline."))
    reply = answer(server, case["body"], stream)
    tokens = server.backend.generations[0].prompt
    prompt = server.tokenizer.decode(tokens)
    for check, expected in case["expect"].items():
        match check:
            case "same_prompt_as":
                answer(server, expected, stream)
                assert server.backend.generations[1].prompt == tokens
            case "content_matches":
                assert re.fullmatch(expected, reply["content"], re.DOTALL)
            case "reasoning_tokens_at_most":
                assert 0 < len(reply["reasoning"].encode()) <= expected
            case "prompt_holds":
                assert [prompt.count(text) for text in expected] == [1] * len(expected)
            case "prompt_matches":
                assert re.search(expected, prompt)
            case "prompt_ends_with":
                assert prompt.endswith(expected)
            case "prompt_token_counts":
                assert {tag: tokens.count(server.tokenizer.pipeline.token_to_id(tag)) for tag in expected} == expected
            case _:
                assert reply[check] == expected
