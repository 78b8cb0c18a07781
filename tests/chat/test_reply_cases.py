"""The replies in tests/data/cases, from a model that follows its grammar, a token at a time and all at once."""

import json

import pytest

from baton.chat.constraints import Constraints
from baton.chat.conversation import Conversation, Message
from baton.chat.detokenizer import Detokenizer
from baton.chat.events import CallArguments, ContentText
from baton.chat.grammar import grammar_tokenizer
from baton.chat.grammar_check import checked_grammar
from baton.chat.loading import load_model_text
from tests.chat.folders import CASE_VOCAB, CASES, case_folder
from tests.chat.following import follow
from tests.chat.replies import parse

REPLIES = [json.loads(line) for line in (CASES / "replies.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("case", REPLIES, ids=lambda case: case["name"])
def test_a_reply_from_the_field(tmp_path, case):
    text, cut = load_model_text(case_folder(tmp_path, case["format"])), case.get("cut", False)
    conversation = Conversation([Message("user", "Go.")], [tool["function"] for tool in case.get("tools", [])])
    form = text.chat_format.reply_form(conversation, text.chat_format.render(conversation))
    constraints, grammar = Constraints(), ""
    if "request" in case:
        name = case["request"]["tool_choice"]["function"]["name"]
        constraints = Constraints(must_call=True, one_call=True, allowed_tools=frozenset([name]))
        grammar = checked_grammar(text, grammar_tokenizer(text, CASE_VOCAB), form, constraints)
    detokenizer = Detokenizer(text.tokenizer.reply_bytes(form.markers))
    pieces = [detokenizer.push(token) for token in follow(text, grammar, case["output"])]
    parsed = parse(pieces, form, cut=cut, constraints=constraints)
    assert parse(["".join(pieces)], form, cut=cut, constraints=constraints).events == parsed.events

    for check, expected in case["expect"].items():
        match check:
            case "content" | "reasoning":
                assert getattr(parsed, check).strip() == expected
            case "tool_calls":  # as text, since True == 1
                assert repr(parsed.calls) == repr([(call["name"], call["arguments"]) for call in expected])
            case "finish_reason":
                assert ("length" if cut else "tool_calls" if parsed.calls else "stop") == expected
            case "arguments_one_of":
                ((_, arguments),) = parsed.calls
                assert repr(arguments) in map(repr, expected)
            case "argument_chunks_at_least":
                assert parsed.steps_with(CallArguments) >= expected
            case "content_chunks_at_least":
                assert parsed.steps_with(ContentText) >= expected
            case "usage_reasoning_tokens":
                assert expected[0] <= parsed.reasoning_tokens <= expected[1]
            case _:
                pytest.fail(f"unknown check {check}")
