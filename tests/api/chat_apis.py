"""Asks one chat request through any of the three HTTP APIs, and reads the replies into one form."""

import json
from dataclasses import dataclass, field

import pytest

from tests.api.agents import named_events
from tests.api.scripted import events

every_api = pytest.mark.parametrize("api", ["chat", "messages", "responses"])
streamed_and_whole = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

_STOP_REASONS = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}


@dataclass
class Answer:
    """Each text is kept as the pieces in which it came."""

    content: list = field(default_factory=list)
    reasoning: list = field(default_factory=list)
    calls: list = field(default_factory=list)  # (name, the pieces of its arguments)
    finish_reason: str = ""
    reasoning_tokens: int = 0

    @property
    def tool_calls(self):
        return [{"name": name, "arguments": json.loads("".join(pieces))} for name, pieces in self.calls]


def ask(server, api, body, stream):
    """`body` is that of a chat completion. Fields that have no counterpart are sent as they are."""
    path, translate, read = _APIS[api]
    response = server.http.post(path, json=translate(dict(body)) | {"stream": stream})
    assert response.status_code == 200, response.text
    return read(response, stream)


def _read_chat(response, stream):
    answer, chunks = Answer(), events(response) if stream else [response.json()]
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        message, answer.finish_reason = choice["delta" if stream else "message"], choice["finish_reason"]
        answer.content += filter(None, [message.get("content")])
        answer.reasoning += filter(None, [message.get("reasoning_content")])
        for call in message.get("tool_calls", []):
            if "id" in call:
                answer.calls.append((call["function"]["name"], []))
            answer.calls[call.get("index", -1)][1].extend(filter(None, [call["function"]["arguments"]]))
    answer.reasoning_tokens = chunks[-1]["usage"]["completion_tokens_details"]["reasoning_tokens"]
    return answer


def _as_messages(body):
    def turn(message):
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            return {"role": "user", "content": [result]}
        if "tool_calls" not in message:
            return message
        calls = [
            {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": _input_of(call)}
            for call in message["tool_calls"]
        ]
        return {"role": "assistant", "content": calls}

    tools = [dict(tool["function"]) for tool in body.get("tools", [])]
    for tool in tools:
        tool["input_schema"] = tool.pop("parameters", {"type": "object"})
    if (choice := body.pop("tool_choice", None)) == "required":
        body["tool_choice"] = {"type": "any"}
    elif choice:  # of one tool, since Messages cannot allow some
        (named,) = choice["allowed_tools"]["tools"] if "allowed_tools" in choice else [choice]
        body["tool_choice"] = {"type": "tool", "name": named["function"]["name"]}
    body.pop("parallel_tool_calls", None)
    if given := body.pop("response_format", None):
        body["output_config"] = {"format": {"type": "json_schema", "schema": given["json_schema"]["schema"]}}
    return {"max_tokens": 4000} | body | {"messages": list(map(turn, body["messages"])), "tools": tools}


def _input_of(call):
    try:
        return json.loads(call["function"]["arguments"])
    except ValueError:
        return call["function"]["arguments"]


def _read_messages(response, stream):
    if stream:
        *steps, ending, _ = named_events(response)
        parts = [step.get("content_block") or step.get("delta") or {} for step in steps]
        stop, usage = ending["delta"], ending["usage"]
    else:
        stop = response.json()
        parts, usage = stop["content"], stop["usage"]
    answer = Answer()
    for part in parts:
        answer.content += filter(None, [part.get("text")])
        answer.reasoning += filter(None, [part.get("thinking")])
        if "name" in part:
            answer.calls.append((part["name"], [] if stream else [json.dumps(part["input"])]))
        elif "partial_json" in part:
            answer.calls[-1][1].append(part["partial_json"])
    answer.finish_reason = _STOP_REASONS[stop["stop_reason"]]
    answer.reasoning_tokens = usage["output_tokens_details"]["thinking_tokens"]
    return answer


def _as_responses(body):
    def flat(tool):
        return {"type": "function", **tool["function"]}

    items = []
    for message in body.pop("messages"):
        if message["role"] == "tool":
            result = {"call_id": message["tool_call_id"], "output": message["content"]}
            items.append({"type": "function_call_output", **result})
        elif "tool_calls" in message:
            items += (
                {"type": "function_call", "call_id": call["id"], **call["function"]} for call in message["tool_calls"]
            )
        else:
            items.append(message)
    if isinstance(choice := body.get("tool_choice"), dict):
        if allowed := choice.get("allowed_tools"):
            body["tool_choice"] = {"type": "allowed_tools", **allowed, "tools": list(map(flat, allowed["tools"]))}
        else:
            body["tool_choice"] = flat(choice)
    if given := body.pop("response_format", None):
        body["text"] = {"format": {"type": "json_schema", **given["json_schema"]}}
    body["max_output_tokens"] = body.pop("max_tokens", None)
    return body | {"input": items, "tools": list(map(flat, body.get("tools", [])))}


def _read_responses(response, stream):
    steps = named_events(response) if stream else []
    answer, whole = Answer(), steps[-1]["response"] if stream else response.json()
    for item in whole["output"]:
        text = item["arguments"] if "arguments" in item else item["content"][0]["text"]
        pieces = [step["delta"] for step in steps if "delta" in step and step["item_id"] == item["id"]]
        assert not stream or "".join(pieces) == text
        if item["type"] == "function_call":
            answer.calls.append((item["name"], pieces or [text]))
        else:
            (answer.reasoning if item["type"] == "reasoning" else answer.content).extend(pieces or [text])
    answer.finish_reason = "length" if whole["status"] == "incomplete" else "tool_calls" if answer.calls else "stop"
    answer.reasoning_tokens = whole["usage"]["output_tokens_details"]["reasoning_tokens"]
    return answer


_APIS = {
    "chat": ("/v1/chat/completions", lambda body: body | {"stream_options": {"include_usage": True}}, _read_chat),
    "messages": ("/v1/messages", _as_messages, _read_messages),
    "responses": ("/v1/responses", _as_responses, _read_responses),
}
