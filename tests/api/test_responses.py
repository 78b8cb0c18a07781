"""OpenAI's Responses API."""

import json
from itertools import groupby

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from baton.errors import OverloadedError, UnavailableError
from tests.api.agents import QUESTION, SCHEMA, call_text, last_prompt, named_events, will_say
from tests.api.scripted import MODEL

USER = {"role": "user", "content": QUESTION}
TOOL = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
REQUEST = {"model": MODEL, "input": QUESTION, "tools": [TOOL]}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: HUNK"},
}
GOALS = {"type": "namespace", "name": "goals", "description": "", "tools": [TOOL | {"name": "get"}]}


def post(server, **fields):
    return server.http.post("/v1/responses", json=REQUEST | fields)


def ask(server, stream, **fields):
    """The final response. A stream must agree with it, and be numbered without a gap."""
    response = post(server, stream=stream, **fields)
    if not stream:
        assert response.status_code == 200, response.text
        return response.json()
    events = named_events(response)
    final = events[-1]["response"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == f"response.{final['status']}"
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == final["output"]
    for index, item in enumerate(final["output"]):
        deltas = [event for event in events if "delta" in event and event["output_index"] == index]
        assert {event["item_id"] for event in deltas} <= {item["id"]}
        if item["type"] != "tool_search_call":
            assert "".join(event["delta"] for event in deltas) == text_of(item)
    return final


def text_of(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


@pytest.mark.parametrize("tokens_per_update", [1, 50])
@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_text_and_calls(agent, stream, tokens_per_update):
    agent.backend.tokens_per_update = tokens_per_update
    will_say(agent, f'<think>\nLook.\n</think>\n\nOne "moment".\n{call_text(city="北京")}\n{call_text()}')
    response = ask(agent, stream, instructions="Rules", metadata={"job": "7"})
    assert [(item["type"], text_of(item), item["status"]) for item in response["output"]] == [
        ("reasoning", "Look.", "completed"),
        ("message", 'One "moment".', "completed"),
        ("function_call", '{"city": "北京"}', "completed"),
        ("function_call", "{}", "completed"),
    ]
    usage = Response.model_validate(response).usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (
        len(agent.backend.generations[0].prompt),
        1,
    )
    assert (
        usage.output_tokens == agent.backend.tokens_sent > usage.output_tokens_details.reasoning_tokens >= len("Look.")
    )
    repeated = [response[name] for name in ("instructions", "metadata", "tools", "status")]
    assert (repeated, response["baton"]["route"]) == (["Rules", {"job": "7"}, [TOOL], "completed"], "remote")


def test_a_stream_has_its_events_in_order_and_valid(agent):
    will_say(agent, f"<think>So.</think>Wait.{call_text(city='Ghent')}\n{call_text('patch', input='x')}")
    events = named_events(post(agent, stream=True, tools=[TOOL, PATCH]))
    kinds = [event["type"].removeprefix("response.").replace("output_item.", "") for event in events]
    assert " ".join(kind for kind, _ in groupby(kinds)) == (
        "created in_progress added reasoning_text.delta reasoning_text.done done "
        "added content_part.added output_text.delta output_text.done content_part.done done "
        "added function_call_arguments.delta function_call_arguments.done done "
        "added custom_tool_call_input.delta custom_tool_call_input.done done completed"
    )
    assert kinds.count("function_call_arguments.delta") >= len("Ghent")
    assert events[0]["response"]["output"] == []
    validate = TypeAdapter(ResponseStreamEvent).validate_python
    assert all(validate(event).type == event["type"] for event in events)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("output", ["word " * 20, f"<think>{'word ' * 20}", call_text(city="word " * 20)])
def test_a_reply_that_is_cut_off_is_incomplete(agent, stream, output):
    will_say(agent, output)
    response = ask(agent, stream, max_output_tokens=60)
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [item["status"] for item in response["output"]] == ["incomplete"]


@pytest.mark.parametrize("stream", [False, True])
def test_codexs_kinds_of_tool_are_restored_and_replayed(agent, stream):
    patch = '*** Begin\n+"é"\n'
    search = {"type": "tool_search", "execution": "client", "description": "Finds", "parameters": {"type": "object"}}
    tools = [PATCH, GOALS, search, {"type": "web_search", "external_web_access": False}]
    calls = [call_text("patch", input=patch), call_text("goals__get", city="A"), call_text("tool_search", query="tide")]
    will_say(agent, "\n".join(calls), call_text("tide", city="B"))
    output = ask(agent, stream, tools=tools)["output"]
    assert [(item["type"], item.get("name"), item.get("namespace"), text_of(item)) for item in output] == [
        ("custom_tool_call", "patch", None, patch),
        ("function_call", "get", "goals", '{"city": "A"}'),
        ("tool_search_call", None, None, {"query": "tide"}),
    ]
    first = last_prompt(agent)
    assert "start: HUNK" in first and "web_search" not in first

    found = TOOL | {"name": "tide", "description": "High water", "defer_loading": True}
    results = [
        {"type": "custom_tool_call_output", "call_id": output[0]["call_id"], "output": "Done"},
        {
            "type": "function_call_output",
            "call_id": output[1]["call_id"],
            "output": [{"type": "input_text", "text": "1"}],
        },
        {"type": "tool_search_output", "call_id": output[2]["call_id"], "execution": "client", "tools": [found]},
    ]
    (call,) = ask(agent, stream, tools=tools, input=[USER, *output, *results])["output"]
    assert last_prompt(agent).startswith(first + "\n".join(calls)) and "High water" in last_prompt(agent)
    assert (call["name"], json.loads(call["arguments"])) == ("tide", {"city": "B"})


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ("required", "weather"),
        ({"type": "function", "name": "get"}, "get"),
        ({"type": "custom", "name": "patch"}, "patch"),
        ({"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]}, "patch"),
    ],
)
def test_tool_choice(agent, choice, name):
    will_say(agent, call_text(city="Ghent"))
    response = ask(agent, False, tools=[TOOL, PATCH, GOALS], tool_choice=choice, reasoning={"effort": "none"})
    assert response["output"][0]["name"] == name


def test_the_sdk_parses_a_streamed_text_format(agent):
    class Verdict(BaseModel):
        dry: bool

    will_say(agent, '{"dry": true} or so')
    with agent.sdk.responses.stream(model=MODEL, input=QUESTION, text_format=Verdict) as events:
        assert events.get_final_response().output_parsed == Verdict(dry=True)


def test_an_overflow_fails_a_stream_as_codex_expects(agent):
    agent.backend.max_length = 20
    response = post(agent)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    events = named_events(post(agent, stream=True))
    assert [event["type"] for event in events] == ["response.created", "response.in_progress", "response.failed"]
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"


def test_a_failure_has_a_status_before_the_stream_and_an_event_within_it(agent):
    agent.backend.script = [OverloadedError("full")]
    assert post(agent, stream=True).status_code == 429
    agent.backend.script = [*agent.tokenizer.encode(call_text(city="Ghent"))[:-5], UnavailableError("lost")]
    events = named_events(post(agent, stream=True))
    failed = Response.model_validate(events[-1]["response"])
    assert (events[-1]["type"], failed.status, failed.error.message) == ("response.failed", "failed", "lost")
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-2]["type"] == "response.function_call_arguments.delta"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
        ({"input": [{"id": "msg_1"}]}, "input[0].type"),
        ({"input": [{"type": "compaction"}]}, "input[0].type"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]},
            "input[0].content[0].file_id",
        ),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"tools": [TOOL, TOOL]}, "tools[1].name"),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tool_choice": {"type": "function", "name": "g"}}, "tool_choice.name"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "text"}}}}, "text.format"),
        ({"reasoning": {"effort": "great"}}, "reasoning.effort"),
    ],
)
def test_a_bad_field_is_named(agent, fields, param):
    response = post(agent, stream=True, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
