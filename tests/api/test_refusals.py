import json
import socket

import pytest

from baton.router.api import limits

USER = {"role": "user", "content": "hi"}
TOOL = {"type": "function", "function": {"name": "f"}}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def refusal(server, path, content, status=400):
    response = server.http.post(path, content=content if isinstance(content, bytes) else json.dumps(content))
    assert response.status_code == status, response.text
    assert server.backend.generations == []
    error = response.json()["error"]
    assert error["type"] == "invalid_request_error"
    assert error["message"].startswith(f"{error['param']}: ")
    return error["param"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("frequency_penalty", 2.5),
        ("repetition_penalty", 0),
        ("logit_bias", {"five": 1}),
        ("logit_bias", {"49152": 1}),
        ("logit_bias", dict.fromkeys(range(limits.MAX_BIASED_TOKENS + 1), 1)),
        ("min_p", 1.1),
        ("min_tokens", 17),
        ("best_of", 2),
        ("timeout", 0),
        ("response_format", "json"),
        ("temperature", float("nan")),
        ("temperature", -1),
        ("temperature", "1"),
        ("top_p", 1.5),
        ("top_k", -2),
        ("n", 0),
        ("n", limits.MAX_CHOICES + 1),
        ("seed", 2**64),
        ("max_tokens", 0),
        ("max_tokens", 256),
        ("max_completion_tokens", 10**30),
        ("logprobs", 21),
        ("stop", ["x"] * (limits.MAX_STOP_STRINGS + 1)),
        ("stop", "x" * (limits.MAX_STOP_LENGTH + 1)),
        ("stop_token_ids", [49152]),
        ("stream", "yes"),
        ("prompt", None),
        ("prompt", ""),
        ("prompt", []),
        ("prompt", [-1]),
        ("prompt", [49152]),
        ("prompt", [1] * 256),
        ("prompt", "a\ud800"),
        ("prompt", ["a"] * (limits.MAX_CHOICES + 1)),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_completion_field_is_named(server, field, value):
    assert refusal(server, "/v1/completions", {"prompt": "hi", field: value}) == field


@pytest.mark.parametrize("prompt", [[1, True], [1, 2.5], [1, "a"], ["a", []], ["a", None], [[1], [10**30]]])
def test_a_bad_item_of_a_prompt_list_is_named(server, prompt):
    assert refusal(server, "/v1/completions", {"prompt": prompt}) == "prompt[1]"


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [USER] * (limits.MAX_MESSAGES + 1)}, "messages"),
        ({"messages": ["hi"]}, "messages[0]"),
        ({"messages": [USER, {"role": "robot", "content": ""}]}, "messages[1].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "\udc00"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function.name"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"echo": True}, "echo"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": "f"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "tool_choice.function.name"),
        ({"tools": [TOOL], "tool_choice": "required", "min_tokens": 1}, "min_tokens"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"tools": [TOOL, TOOL]}, "tools[1].function.name"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        (
            {"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}]},
            "tools[0].function.parameters.type",
        ),
        (
            {"tools": [{"function": {"name": "f", "parameters": {"required": "a"}}}]},
            "tools[0].function.parameters.required",
        ),
        ({"tools": [{"function": {"name": "f", "parameters": []}}]}, "tools[0].function.parameters"),
        ({"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage"),
    ],
)
def test_a_bad_chat_field_is_named(deepseek, body, field):
    deepseek.backend.max_length = 4096
    assert refusal(deepseek, "/v1/chat/completions", {"messages": [USER], **body}) == field


def test_a_template_without_a_known_call_syntax_refuses_tools(server):
    assert refusal(server, "/v1/chat/completions", {"messages": [USER], "tools": [TOOL]}) == "tools"


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 100_000], ids=lambda body: str(body[:16])
)
def test_a_body_that_is_not_a_json_object(server, body):
    assert refusal(server, "/v1/completions", body) == "body"


def test_the_depth_limit_is_exact_and_a_byte_order_mark_is_fine(server):
    assert refusal(server, "/v1/completions", {"prompt": [1], "metadata": nested(limits.MAX_JSON_DEPTH)}) == "body"
    body = json.dumps({"prompt": [1], "metadata": nested(limits.MAX_JSON_DEPTH - 1)}).encode("utf-8-sig")
    assert server.http.post("/v1/completions", content=body).status_code == 200


def test_text_that_cannot_fit_is_refused_without_tokenising(server):
    response = server.http.post("/v1/completions", json={"prompt": "a " * 2**20})
    assert response.json()["error"]["code"] == "context_length_exceeded"


def test_choices_cannot_multiply_a_prompt_without_bound(server, monkeypatch):
    monkeypatch.setattr("baton.router.api.service.MAX_PROMPT_TOKENS", 11)
    assert refusal(server, "/v1/completions", {"prompt": [[1, 2], [3, 4]], "n": 3}) == "n"
    assert server.http.post("/v1/completions", json={"prompt": [[1, 2], [3, 4]], "n": 2}).status_code == 200


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as connection:
        size = limits.MAX_BODY_BYTES + 1
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {size}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_an_oversized_chunked_body_is_refused(server):
    response = server.http.post("/v1/completions", content=(b" " * 2**20 for _ in range(33)))
    assert (response.status_code, response.json()["error"]["param"]) == (413, "body")


def test_only_the_served_model_is_found(server):
    assert refusal(server, "/v1/completions", {"prompt": "hi", "model": "example"}, status=404) == "model"
    assert server.http.post("/v1/completions", json={"prompt": "hi", "model": "scripted"}).status_code == 200
