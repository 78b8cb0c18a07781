"""Whichever value of a full request is replaced by junk, the answer is a reply or a 4xx that names a field."""

import copy
import random

import pytest

from tests.api.agents import SCHEMA

JUNK = [None, True, -1, 2**70, 1.5, "", "junk", [], [None], ["junk"], [[]], [{}], {}, {"type": []}, {"type": "junk"}]
FUNCTION = {"name": "f", "description": "", "parameters": SCHEMA, "strict": False}
TEXT = {"type": "text", "text": "a"}
SHARED = {
    "stream": False,
    "seed": 1,
    "priority": 1,
    "logit_bias": {"5": 1},
    "thinking": {"type": "enabled", "budget_tokens": 9},
    "chat_template_kwargs": {"enable_thinking": True},
    "continue_final_message": False,
}
BODIES = {
    "/v1/chat/completions": {
        "max_tokens": 2,
        "messages": [
            {"role": "system", "content": [TEXT], "name": "a"},
            {"role": "user", "content": "a"},
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "a"}, TEXT],
                "tool_calls": [{"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "a"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"function": FUNCTION}]}},
        "structured_outputs": {"choice": ["a"]},
        "stream_options": {"include_usage": True},
        "modalities": ["text"],
    },
    "/v1/messages": {
        "max_tokens": 2,
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "content", "content": [TEXT]}}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a"},
                    {"type": "tool_use", "id": "c", "name": "f", "input": {"city": "a"}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "c",
                        "content": [{"type": "tool_reference", "tool_name": "g"}],
                    },
                    {"type": "search_result", "title": "a", "source": "a", "content": [TEXT]},
                ],
            },
            {"role": "system", "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "g"}}]},
        ],
        "tools": [
            {"name": "f", "input_schema": SCHEMA, "input_examples": [{}]},
            {"name": "g", "input_schema": SCHEMA, "defer_loading": True},
        ],
        "tool_choice": {"type": "tool", "name": "f"},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    },
    "/v1/responses": {
        "max_output_tokens": 2,
        "instructions": "a",
        "input": [
            {"role": "user", "content": [TEXT]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "namespace": "n", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "d", "name": "p", "input": "a"},
            {"type": "function_call_output", "call_id": "c", "output": [TEXT]},
            {"type": "tool_search_output", "call_id": "d", "tools": [{"type": "function", "name": "g"}]},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]},
            {"type": "custom", "name": "p", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}},
        ],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "include": ["reasoning.encrypted_content"],
    },
}


def places(value, path=()):
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, member in members:
        yield (*path, key)
        yield from places(member, (*path, key))


def replaced(body, place, junk):
    owner = body = copy.deepcopy(body)
    for key in place[:-1]:
        owner = owner[key]
    owner[place[-1]] = junk
    return body


@pytest.mark.parametrize("chat_format", ["xml-calls", "deepseek-v4"])
@pytest.mark.parametrize("path", BODIES)
def test_junk_is_never_an_internal_error(case_server, thorough, path, chat_format):
    server, body = case_server(chat_format), BODIES[path] | SHARED
    server.backend.script = [65, min(server.text.eos_token_ids)]
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    changes = [(place, junk) for place in places(body) for junk in JUNK]
    for place, junk in changes if thorough else random.Random(0).sample(changes, 150):
        response = server.http.post(path, json=replaced(body, place, junk))
        assert response.status_code in (200, 400), (place, junk, response.text)
        if response.status_code == 400:
            field = response.json()["error"]["message"].partition(": ")[0]
            assert field and " " not in field, (place, junk, response.text)
