"""Anthropic's Messages API."""

import json
import re
from itertools import groupby

import anthropic
import pydantic
import pytest

from baton.errors import OverloadedError, UnavailableError
from tests.api.agents import QUESTION, SCHEMA, call_text, last_prompt, named_events, will_say
from tests.api.scripted import HANG, MODEL, serve
from tests.chat.folders import TINY

USER = {"role": "user", "content": QUESTION}
TOOL = {"name": "weather", "input_schema": SCHEMA}
REQUEST = {"model": MODEL, "max_tokens": 500, "messages": [USER], "tools": [TOOL]}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "weather", "input": {}}]}


def text(words):
    return {"type": "text", "text": words}


def client(server, **key):
    url = f"http://127.0.0.1:{server.port}"
    return anthropic.Anthropic(base_url=url, max_retries=0, http_client=server.http, **key or {"api_key": "unused"})


def ask(server, stream, **fields):
    if not stream:
        return client(server).messages.create(**REQUEST | fields)
    with client(server).messages.stream(**REQUEST | fields) as events:
        return events.get_final_message()


def post(server, **fields):
    return server.http.post("/v1/messages?beta=true", json=REQUEST | fields)


def prompt_for(server, **fields):
    response = post(server, **fields)
    assert response.status_code == 200, response.text
    return last_prompt(server)


@pytest.mark.parametrize("tokens_per_update", [1, 50])
@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_text_and_calls(agent, stream, tokens_per_update):
    agent.backend.tokens_per_update = tokens_per_update
    will_say(agent, f'<think>\nLook.\n</think>\n\nOne "moment".\n{call_text(city="北京")}\n{call_text()}')
    message = ask(agent, stream)
    thinking, words, first, second = message.content
    assert (thinking.thinking, bool(thinking.signature), words.text) == ("Look.", True, 'One "moment".')
    assert [(call.name, call.input) for call in (first, second)] == [("weather", {"city": "北京"}), ("weather", {})]
    assert (message.stop_reason, first.id != second.id) == ("tool_use", True)
    usage, prompt = message.usage, agent.backend.generations[0].prompt
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (len(prompt) - 1, 1)
    assert usage.output_tokens == agent.backend.tokens_sent


def test_a_stream_has_its_events_in_order_and_valid(agent):
    will_say(agent, f"<think>So.</think>Wait.{call_text(city='Ghent')}")
    events = named_events(post(agent, stream=True))
    kinds = [event.get("delta", {}).get("type") or event["type"].removeprefix("content_block_") for event in events]
    assert " ".join(kind for kind, _ in groupby(kinds)) == (
        "message_start start thinking_delta signature_delta stop start text_delta stop start input_json_delta stop "
        "message_delta message_stop"
    )
    assert kinds.count("input_json_delta") >= len("Ghent")
    assert [event["index"] for event in events if event["type"] == "content_block_stop"] == [0, 1, 2]
    for event in events:
        pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
    whole = post(agent).json()
    anthropic.types.Message.model_validate(whole)
    assert events[-2]["baton"] == whole["baton"] and whole["baton"]["route"] == "remote"


@pytest.mark.parametrize("stream", [False, True])
def test_stop_reasons(agent, stream):
    will_say(agent, "one two three")
    endings = [ask(agent, stream, **each) for each in ({}, {"max_tokens": 3}, {"stop_sequences": ["x", " tw"]})]
    assert [(each.content[0].text, each.stop_reason, each.stop_sequence) for each in endings] == [
        ("one two three", "end_turn", None),
        ("one", "max_tokens", None),
        ("one", "stop_sequence", " tw"),
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("cut", "reason"), [({"max_tokens": 60}, "max_tokens"), ({"stop_sequences": ["!"]}, "stop_sequence")]
)
def test_a_call_that_is_cut_off_has_no_input_to_act_on(agent, stream, cut, reason):
    will_say(agent, call_text(city="Ghent, or anywhere else nearby!"))
    message = ask(agent, stream, **cut)
    assert (message.stop_reason, [block.input for block in message.content]) == (reason, [{}])


@pytest.mark.parametrize(
    ("choice", "calls"),
    [
        ({"type": "auto"}, ["weather", "tide"]),
        ({"type": "any", "disable_parallel_tool_use": True}, ["weather"]),
        ({"type": "tool", "name": "tide"}, ["tide"]),
    ],
)
def test_tool_choice(agent, choice, calls):
    will_say(agent, f"{call_text(city='Ghent')}\n{call_text('tide')}")
    tools = [TOOL, {"name": "tide", "input_schema": {"type": "object", "additionalProperties": False}}]
    message = ask(agent, False, tools=tools, tool_choice=choice, thinking={"type": "disabled"})
    assert [block.name for block in message.content] == calls
    assert "weather" not in prompt_for(agent, tool_choice={"type": "none"})


def test_an_output_format_constrains_the_text(agent):
    will_say(agent, "No.")
    config = {"format": {"type": "json_schema", "schema": {"const": {"dry": True}}}, "effort": "high"}
    message = ask(agent, False, tools=[], output_config=config, thinking={"type": "disabled"})
    assert json.loads(message.content[0].text) == {"dry": True}


def test_a_final_assistant_message_is_continued(agent):
    assert prompt_for(agent, messages=[USER, {"role": "assistant", "content": "It is"}]).endswith("It is")
    assert prompt_for(agent, messages=[USER, {"role": "assistant", "content": []}]) == prompt_for(agent)


def test_what_claude_code_varies_between_turns_leaves_the_prefix_alone(agent):
    def system(version):
        return [text(f"x-anthropic-billing-header: cc_version={version};"), text("Rules") | {"cache_control": {}}]

    first = prompt_for(agent, system=system(1), messages=[USER, {"role": "system", "content": [text("Today")]}])
    results = {
        "role": "user",
        "content": [text("Note"), {"type": "tool_result", "tool_use_id": "t1", "content": "Dry"}],
    }
    second = prompt_for(agent, system=system(2), messages=[USER, {"role": "system", "content": "Today"}, CALL, results])
    assert second.startswith(first) and "billing" not in first and "Rules" in first
    assert second.index("Dry") < second.index("Note")


def test_a_deferred_tool_is_defined_where_it_is_loaded(case_server):
    server = case_server("xml-calls")
    schema = {"type": "object", "properties": {"zip": {"type": "string"}}}
    tools = [TOOL, {"name": "post", "description": "Sends mail", "input_schema": schema, "defer_loading": True}]
    will_say(
        server, "</think><tool_call>\n<function=post>\n<parameter=zip>\n90210\n</parameter>\n</function>\n</tool_call>"
    )
    first = prompt_for(server, tools=tools)
    found = {
        "type": "tool_result",
        "tool_use_id": "t1",
        "content": [{"type": "tool_reference", "tool_name": "post"}] * 2,
    }
    message = ask(server, False, tools=tools, messages=[USER, CALL, {"role": "user", "content": [found]}])
    assert "Sends mail" not in first and last_prompt(server).count("Sends mail") == 1
    assert last_prompt(server).startswith(first.removesuffix("<think>\n"))
    assert (message.content[-1].name, message.content[-1].input) == ("post", {"zip": "90210"})


def test_other_blocks_reach_the_prompt_or_are_passed_over(agent):
    document = {
        "type": "document",
        "title": "Log",
        "source": {"type": "text", "media_type": "text/plain", "data": "Fog"},
    }
    opaque = [{"type": "redacted_thinking", "data": "xyzzy"}, {"type": "web_search_tool_result", "content": "xyzzy"}]
    failed = {"type": "tool_result", "tool_use_id": "t1", "is_error": True, "content": [text("No"), text("city")]}
    messages = [{"role": "user", "content": [document]}, {"role": "assistant", "content": opaque}, CALL]
    prompt = prompt_for(agent, messages=[*messages, {"role": "user", "content": [failed]}])
    assert "Log\nFog" in prompt and "Error: No\ncity" in prompt and "xyzzy" not in prompt
    assert prompt.count("<|im_start|>assistant") == 2


def test_count_tokens_counts_the_prompt_even_past_the_context(agent):
    request = {"model": MODEL, "messages": [USER], "tools": [TOOL], "system": "Rules"}
    ask(agent, False, system="Rules")
    length = len(agent.backend.generations[0].prompt)
    agent.backend.max_length = 10
    assert client(agent).messages.count_tokens(**request).input_tokens == length


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_has_the_wording_that_claude_code_looks_for(agent, stream):
    length = len(agent.tokenizer.encode(prompt_for(agent)))
    for agent.backend.max_length in length - 50, length:
        response = post(agent, stream=stream)
        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (400, "invalid_request_error")
        counts = re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"]).groups()
        assert tuple(map(int, counts)) == (length, agent.backend.max_length - 1)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": [], "system": "Rules"}, "messages"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 7}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": CALL["content"]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "messages[0].content[0].tool_use_id"),
        (
            {"messages": [{"role": "user", "content": [{"type": "document", "source": {"type": "base64"}}]}]},
            "messages[0].content[0].source.type",
        ),
        ({"system": [{"type": "image"}]}, "system[0].type"),
        ({"stop_sequences": [1]}, "stop_sequences[0]"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "tool", "name": "g"}}, "tool_choice.name"),
        ({"tools": [], "tool_choice": {"type": "any"}}, "tool_choice"),
        ({"thinking": {"type": "deep"}}, "thinking.type"),
    ],
)
def test_a_bad_field_is_named(agent, fields, field):
    response = post(agent, **fields)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert response.json()["error"]["message"].startswith(f"{field}: ")


@pytest.mark.parametrize(
    ("script", "fields", "status", "kind"),
    [
        ([], {"model": "another"}, 404, "not_found_error"),
        ([OverloadedError("full")], {}, 429, "rate_limit_error"),
        ([UnavailableError("gone")], {}, 503, "overloaded_error"),
        ([HANG], {"timeout": 0.01}, 504, "timeout_error"),
        ([KeyError("a secret")], {}, 500, "api_error"),
    ],
)
def test_failures_have_anthropics_types(agent, script, fields, status, kind):
    agent.backend.script = script
    response = post(agent, stream=True, **fields)
    assert (response.status_code, response.json()["error"]["type"]) == (status, kind)
    assert ("retry-after" in response.headers, "secret" in response.text) == (status in (429, 503), False)


def test_a_failure_in_mid_stream_is_an_error_event(agent):
    agent.backend.script = [*agent.tokenizer.encode("Hi"), UnavailableError("the worker was lost")]
    *earlier, last = named_events(post(agent, stream=True))
    assert last["error"] == {"type": "overloaded_error", "message": "the worker was lost"}
    assert earlier[-1]["type"] == "content_block_delta"
    with pytest.raises(anthropic.APIStatusError, match="the worker was lost"):
        ask(agent, True)


def test_the_key_may_come_either_way(monkeypatch):
    monkeypatch.setenv("BATON_API_KEYS", "right")
    with serve(TINY, 512) as server:
        for key in {"api_key": "right"}, {"auth_token": "right"}:
            assert client(server, **key).messages.count_tokens(model=MODEL, messages=[USER]).input_tokens
        both = {"x-api-key": "wrong", "authorization": "Bearer right"}
        assert server.http.post("/v1/messages/count_tokens", json={"messages": [USER]}, headers=both).is_success
        for headers in {}, {"x-api-key": "wrong"}, {"x-api-key": ""}, {"x-api-key": b"\xff"}:
            response = server.http.post("/v1/messages", json=REQUEST, headers=headers)
            assert (response.status_code, response.json()["error"]["type"]) == (401, "authentication_error")
