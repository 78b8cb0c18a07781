import json

import pytest

from baton.chat.conversation import ToolCall
from baton.chat.deepseek.dsml import write_calls
from baton.chat.deepseek.formats import V41Format
from tests.api.scripted import MODEL

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALLS = [ToolCall("weather", {"city": "北京", "days": 2}), ToolCall("weather", {})]


def chat(server, stream, **request):
    if not stream:
        return server.sdk.chat.completions.create(model=MODEL, **request).choices[0]
    with server.sdk.chat.completions.stream(model=MODEL, **request) as chunks:
        return chunks.get_final_completion().choices[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_templated_chat(server, stream):
    tokens = server.backend.script = [*server.tokenizer.encode("Hi 🙂"), 2]
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "Rules"}, {"role": "user", "content": parts}]
    choice = chat(server, stream, messages=messages, logprobs=True, top_logprobs=2, reasoning_effort="none")
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "Hi 🙂", "stop")
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == "Hi 🙂<|im_end|>"
    assert [entry.logprob for entry in choice.logprobs.content] == [-token / 1024 for token in tokens]
    assert [(top.token, top.logprob) for top in choice.logprobs.content[0].top_logprobs] == [("8", 0), ("9", -1)]

    (generation,) = server.backend.generations
    assert server.tokenizer.decode(generation.prompt) == (
        "<|im_start|>system\nRules<|im_end|>\n<|im_start|>user\na\nb<|im_end|>\n<|im_start|>assistant\n"
    )
    assert generation.sampling.max_tokens == 256 - len(generation.prompt)
    assert server.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == generation.prompt


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip_extends_the_first_prompt_and_reply(deepseek, stream):
    backend = deepseek.backend
    backend.max_length = 4096
    backend.script = [*deepseek.tokenizer.encode(f"Look it up.</think>\n\n{write_calls(V41Format.dsml, CALLS)}"), 1]
    choice = chat(deepseek, stream, messages=HELLO, tools=TOOLS)
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Look it up.")
    assert not choice.message.content
    assert [ToolCall(call.function.name, json.loads(call.function.arguments)) for call in calls] == CALLS
    assert calls[0].id != calls[1].id

    results = [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in calls]
    chat(deepseek, stream, messages=[*HELLO, choice.message.model_dump(), *results], tools=TOOLS)
    first_turn = backend.generations[0].prompt + backend.script
    assert backend.generations[1].prompt[: len(first_turn)] == first_turn


def test_a_call_cut_off_by_the_token_limit_keeps_its_arguments_so_far(deepseek):
    deepseek.backend.max_length = 4096
    written = write_calls(V41Format.dsml, CALLS)
    deepseek.backend.script = deepseek.tokenizer.encode(written)
    length = len(deepseek.tokenizer.encode(written.partition("京")[0]))
    choice = chat(deepseek, False, messages=HELLO, tools=TOOLS, max_tokens=length, reasoning_effort="none")
    assert (choice.finish_reason, choice.message.content) == ("length", None)
    assert [call.function.arguments for call in choice.message.tool_calls] == ['{"city": "北']


@pytest.mark.parametrize(
    "switch",
    [{"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}, {"chat_template_kwargs": {"thinking": False}}],
)
def test_chat_mode_with_tools_turned_off(deepseek, switch):
    deepseek.backend.script = [*deepseek.tokenizer.encode("Hi"), 1]
    assert (
        chat(deepseek, False, messages=HELLO, tools=TOOLS, tool_choice="none", extra_body=switch).message.content
        == "Hi"
    )
    prompt = deepseek.tokenizer.decode(deepseek.backend.generations[0].prompt)
    assert prompt == "<｜begin▁of▁sentence｜><｜User｜>Hello<｜Assistant｜></think>"
