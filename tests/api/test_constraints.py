import json

import pytest
from llguidance import LLMatcher
from pydantic import BaseModel

from baton.chat import grammar_check
from baton.chat.grammar import grammar_tokenizer
from baton.chat.lark import MAX_GRAMMAR_CHARACTERS
from baton.chat.loading import load_model_text
from baton.proto import inference_pb2 as pb
from tests.api.scripted import MODEL, serve
from tests.chat.folders import JSON_CALL, TINY, tool_folder

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]


class City(BaseModel):
    name: str


def grammar_for(server, **options):
    server.backend.max_length = 4096
    response = server.http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 1} | options)
    assert response.status_code == 200, response.text
    return server.backend.generations[-1].sampling.grammar


def test_the_sdk_parses_a_reply_that_the_grammar_allows(deepseek):
    tokens = deepseek.tokenizer.encode('So.</think>{"name": "Oslo"}')
    deepseek.backend.script = [*tokens, 1]
    message = deepseek.sdk.chat.completions.parse(model=MODEL, messages=HELLO, response_format=City).choices[0].message
    assert (message.parsed, message.reasoning_content) == (City(name="Oslo"), "So.")
    matcher = LLMatcher(grammar_tokenizer(load_model_text(TINY), 512), deepseek.backend.generations[0].sampling.grammar)
    assert (
        matcher.validate_tokens(deepseek.tokenizer.encode("So.</think>["))
        < len(tokens)
        == matcher.validate_tokens(tokens)
    )


def test_both_servers_make_the_same_grammars(deepseek):
    named, strict = {"type": "function", "function": {"name": "g"}}, [{"function": {"name": "f", "strict": True}}]
    tools = [pb.Tool(name=name) for name in "fg"]
    twins = [
        ({"tools": TOOLS}, {"tools": tools}, ""),
        ({"tools": TOOLS, "tool_choice": "required"}, {"tools": tools, "tool_choice": "required"}, ""),
        ({"tools": TOOLS, "tool_choice": named}, {"tools": tools, "call_tool": "g"}, ""),
        ({"tools": TOOLS, "parallel_tool_calls": False}, {"tools": tools, "parallel_tool_calls": False}, ""),
        ({"tools": strict}, {"tools": [pb.Tool(name="f", strict=True)]}, ""),
        ({"response_format": {"type": "json_object"}}, {}, '{"type": "object"}'),
    ]
    grammars = []
    for body, chat, schema in twins:
        grammars.append(grammar_for(deepseek, **body))
        deepseek.grpc.generate(pb.Chat(messages=HELLO, **chat), json_schema=schema, max_tokens=1)
        assert deepseek.backend.generations[-1].sampling.grammar == grammars[-1]
    assert (grammars[0], len(set(grammars))) == ("", len(twins))
    assert grammar_for(deepseek, tools=strict, tool_choice="none") == ""


def ask_for(server, schema):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    return server.http.post("/v1/completions", json={"prompt": "a", "response_format": wanted})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "text"),
        ({"type": "integer", "minimum": 5, "maximum": 2}, "Unsatisfiable"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"enum": ["x" * MAX_GRAMMAR_CHARACTERS]}, "over the limit"),
    ],
    ids=range(6),
)
def test_a_bad_schema_is_refused_with_its_cause(deepseek, schema, cause):
    response = ask_for(deepseek, schema)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == "response_format"
    assert cause in response.json()["error"]["message"]


def test_a_schema_that_would_crash_or_stall_its_compiler_is_only_refused(monkeypatch):
    monkeypatch.setattr(grammar_check, "MAX_CPU_SECONDS", 0.2)
    links = {str(step): {"$ref": f"#/$defs/{step + 1}"} for step in range(5000)}
    deep, slow = {"$ref": "#/$defs/0", "$defs": links | {"5000": {}}}, {"const": "a" * 10**6}
    with serve(TINY, 512) as server:
        assert "too deeply nested" in ask_for(server, deep).json()["error"]["message"]
        assert "limit of 0.2 s" in ask_for(server, slow).json()["error"]["message"]
        assert ask_for(server, City.model_json_schema()).status_code == 200


def test_a_template_model_calls_tools_and_thinks(tmp_path):
    with serve(tool_folder(tmp_path, JSON_CALL), 512) as server:
        tokenizer = load_model_text(tmp_path).tokenizer
        reply = '<think>\nSo.\n</think>\n\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
        server.backend.script, server.backend.max_length = [*tokenizer.encode(reply), 1], 1024
        with server.sdk.chat.completions.stream(model=MODEL, messages=HELLO, tools=TOOLS) as chunks:
            choice = chunks.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "So.")
    assert (call.function.name, call.function.arguments, choice.message.content or "") == ("f", '{"a": 1}', "")
    assert json.dumps(TOOLS[1]) in tokenizer.decode(server.backend.generations[0].prompt)
