"""One conversation gives the same prompt and the same reply through all three HTTP APIs."""

import base64
import json

import pytest

from baton.chat.conversation import ToolCall
from baton.chat.deepseek.dsml import write_calls
from baton.chat.deepseek.formats import V41Format
from tests.api.agents import QUESTION, SCHEMA, call_text, will_say
from tests.chat.folders import TINY

FUNCTION = {"name": "weather", "description": "Today's", "parameters": SCHEMA}
IMAGE = base64.b64encode((TINY / "image_a.png").read_bytes()).decode()
IMAGE_URL = f"data:image/png;base64,{IMAGE}"
CITIES = {"c1": "Ghent", "c2": "Łódź"}
OUTPUTS = {
    "json-calls": f"<think>\nOnce more.\n</think>\n\nChecking.\n{call_text(city='Oulu')}",
    "xml-calls": "Once more.\n</think>\n\nChecking.\n<tool_call>\n<function=weather>\n<parameter=city>\nOulu\n"
    "</parameter>\n</function>\n</tool_call>",
    "deepseek": "Once more.</think>Checking.\n\n"
    + write_calls(V41Format.dsml, [ToolCall("weather", {"city": "Oulu"})]),
}


def by_chat(server, with_image):
    parts = [{"type": "text", "text": QUESTION}, *[{"type": "image_url", "image_url": {"url": IMAGE_URL}}] * with_image]
    calls = [
        {"id": key, "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for key, city in CITIES.items()
    ]
    messages = [
        {"role": "system", "content": "Rules"},
        {"role": "user", "content": parts},
        {"role": "assistant", "reasoning_content": "Ask.", "content": "Looking.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": key, "content": f"Dry in {city}"} for key, city in CITIES.items()),
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "And Oulu?"},
    ]
    body = {"messages": messages, "tools": [{"type": "function", "function": FUNCTION}], "max_tokens": 400, "seed": 1}
    reply = server.http.post("/v1/chat/completions", json=body | {"reasoning_effort": "high"}).json()
    message, usage = reply["choices"][0]["message"], reply["usage"]
    call = message["tool_calls"][0]["function"]
    said = message["reasoning_content"], message["content"], call["name"], json.loads(call["arguments"])
    return said, usage["prompt_tokens"], usage["completion_tokens"]


def by_messages(server, with_image):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": IMAGE}}
    calls = [
        {"type": "tool_use", "id": key, "name": "weather", "input": {"city": city}} for key, city in CITIES.items()
    ]
    results = [{"type": "tool_result", "tool_use_id": key, "content": f"Dry in {city}"} for key, city in CITIES.items()]
    thinking = {"type": "thinking", "thinking": "Ask.", "signature": "any"}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": QUESTION}, *[image] * with_image]},
        {"role": "assistant", "content": [thinking, {"type": "text", "text": "Looking."}, *calls]},
        {"role": "user", "content": results},
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "And Oulu?"},
    ]
    tool = {"input_schema": SCHEMA, "description": "Today's", "name": "weather"}
    body = {"system": "Rules", "messages": messages, "tools": [tool], "max_tokens": 400, "seed": 1}
    reply = server.http.post("/v1/messages", json=body | {"output_config": {"effort": "high"}}).json()
    (thinking, text, call), usage = reply["content"], reply["usage"]
    said = thinking["thinking"], text["text"], call["name"], call["input"]
    return said, usage["input_tokens"] + usage["cache_read_input_tokens"], usage["output_tokens"]


def by_responses(server, with_image):
    parts = [{"type": "input_text", "text": QUESTION}, *[{"type": "input_image", "image_url": IMAGE_URL}] * with_image]
    items = [
        {"role": "user", "content": parts},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Ask."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        *(
            {"type": "function_call", "call_id": key, "name": "weather", "arguments": f'{{"city":"{city}"}}'}
            for key, city in CITIES.items()
        ),
        *({"type": "function_call_output", "call_id": key, "output": f"Dry in {city}"} for key, city in CITIES.items()),
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "And Oulu?"},
    ]
    body = {"instructions": "Rules", "input": items, "tools": [{"type": "function", **FUNCTION}], "seed": 1}
    body |= {"max_output_tokens": 400, "reasoning": {"effort": "high"}}
    reply = server.http.post("/v1/responses", json=body).json()
    (reasoning, message, call), usage = reply["output"], reply["usage"]
    said = reasoning["content"][0]["text"], message["content"][0]["text"], call["name"], json.loads(call["arguments"])
    return said, usage["input_tokens"], usage["output_tokens"]


@pytest.mark.parametrize("chat_format", OUTPUTS)
def test_the_three_apis_agree(case_server, deepseek, chat_format):
    with_image = chat_format == "deepseek"
    if with_image:
        server = deepseek
        server.backend.max_length, server.backend.script = 4096, [*server.tokenizer.encode(OUTPUTS[chat_format]), 1]
    else:
        server = case_server(chat_format)
        will_say(server, OUTPUTS[chat_format])
    replies = [ask(server, with_image) for ask in (by_chat, by_messages, by_responses)]
    sent = [(each.prompt, each.images, each.sampling) for each in server.backend.generations]
    assert sent == [sent[0]] * 3 and len(sent[0][1]) == with_image
    said = ("Once more.", "Checking.", "weather", {"city": "Oulu"})
    assert replies == [(said, len(sent[0][0]), server.backend.tokens_sent / 3)] * 3
    assert all(words in server.tokenizer.decode(sent[0][0]) for words in ("Rules", "Today's", "Dry in Łódź", "brief"))
