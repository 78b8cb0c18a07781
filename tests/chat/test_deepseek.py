import json

import pytest

from baton.chat.conversation import Conversation, Message, ToolCall
from baton.chat.deepseek.wording import V4_HIGH_EFFORT, V4_MAX_EFFORT
from baton.chat.loading import load_model_text
from baton.errors import RequestError
from baton.router.api.chat_request import ChatBuilder
from baton.router.api.fields import Fields
from baton.router.api.openai.chat_input import read_chat
from tests.chat.folders import TINY, deepseek_folder, small_folder

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"


@pytest.fixture(scope="module")
def text():
    return load_model_text(TINY)


def render(text, messages, **conversation):
    return text.chat_format.encoder.unshield(text.chat_format.render(Conversation(messages, **conversation)))


@pytest.mark.parametrize(
    ("version", "case", "thinking"),
    [("v4.1", "_1", True), ("v4.1", "_3", False), ("v4.1", "_4", False), ("v3.2", "", True)]
    + [("v4", f"_{case}", case < 4) for case in range(1, 5)],
)
def test_the_published_vectors(reference_data, tmp_path, version, case, thinking):
    text = load_model_text(deepseek_folder(tmp_path, version))
    vectors = reference_data / "models/data/encoding" / version
    given = json.loads((vectors / f"test_input{case}.json").read_text())
    body = given if isinstance(given, dict) else {"messages": given}
    for message in body["messages"]:
        message.pop("mask", None)  # for training
    request = Fields(body | {"chat_template_kwargs": {"thinking": thinking}})
    conversation = read_chat(request, ChatBuilder("\n\n")).conversation
    # The vectors end with a finished reply, after which we open the next.
    published = (vectors / f"test_output{case}.txt").read_text().removesuffix("\n")
    expected = published + "<｜Assistant｜>" + ("<think>" if thinking else "</think>")
    rendered = text.chat_format.render(conversation)
    assert rendered == expected
    assert text.chat_format.encoder.encode(rendered).tolist() == text.tokenizer.encode(expected)


def test_earlier_reasoning_is_dropped_unless_there_are_tools(text):
    messages = [Message("user", "a"), Message("assistant", "b", reasoning_content="why"), Message("user", "c")]
    assert render(text, messages, reasoning_effort=30) == (
        f"{BOS}<｜System｜>Reasoning Effort: 30 "
        "(range 1-100, the higher the value, the more thorough the reasoning)\n\n"
        f"<｜User｜>a<｜Assistant｜></think>b{EOS}<｜User｜>c<｜Assistant｜><think>"
    )
    assert "<｜Assistant｜><think>why</think>b" in render(text, messages, tools=[{"name": "f"}])


def test_results_join_one_user_turn_in_call_order(text):
    messages = [
        Message("assistant", "", tool_calls=[ToolCall("f", {}, "first"), ToolCall("f", {}, "second")]),
        Message("tool", "2", tool_call_id="second"),
        Message("tool", "1", tool_call_id="first"),
        Message("user", "and?"),
        Message("system", "hurry"),
    ]
    assert render(text, messages, reasoning_effort="none").endswith(
        f"{EOS}<｜User｜><tool_result>1</tool_result>\n\n<tool_result>2</tool_result>\n\nand?"
        "<｜System｜>hurry<｜Assistant｜></think>"
    )


@pytest.mark.parametrize(("effort", "budget"), [(None, 75), ("low", 50), ("high", 75), ("max", 100), (1, 1)])
def test_reasoning_effort(text, effort, budget):
    for way in {"reasoning_effort": effort}, {"options": {"reasoning_effort": effort}}:
        assert f"Reasoning Effort: {budget} (" in render(text, [Message("user", "a")], **way)


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"reasoning_effort": 101}, "reasoning_effort"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"options": {"reasoning_effort": [1]}}, "chat_template_kwargs.reasoning_effort"),
        ({"options": {"thinking": "yes"}}, "chat_template_kwargs.thinking"),
        ({"reasoning_effort": "none", "options": {"thinking": True}}, "chat_template_kwargs"),
    ],
)
def test_bad_settings_are_named(text, settings, field):
    with pytest.raises(RequestError) as refusal:
        render(text, [Message("user", "a")], **settings)
    assert refusal.value.field == field


@pytest.mark.parametrize("version", ["v3.2", "v4", "v4.1"])
def test_no_part_of_a_conversation_can_spell_a_control_token(tmp_path, version):
    text = load_model_text(deepseek_folder(tmp_path, version))

    def controls(words):
        call = ToolCall(words, {words: words, "list": [words]})
        reply = Message("assistant", words, reasoning_content=words, tool_calls=[call])
        messages = [Message("system", words), Message("user", words), reply, Message("tool", words)]
        rendered = text.chat_format.render(Conversation(messages, [{"name": "f", "description": words}]))
        tokens = text.chat_format.encoder.encode(rendered)
        assert text.tokenizer.decode(tokens).count(words) == 10
        return [token for token in tokens if token in text.tokenizer.added]

    assert controls("".join(added.content for added in text.tokenizer.added.values())) == controls("harmless")


def test_two_messages_cannot_spell_a_control_token_between_them(tmp_path):
    text = load_model_text(small_folder(tmp_path, chat_template="{{ messages | map(attribute='content') | join }}"))
    rendered = text.chat_format.render(Conversation([Message("system", "<｜Us"), Message("user", "er｜>")]))
    tokens = text.chat_format.encoder.encode(rendered)
    assert "<｜User｜>" in text.tokenizer.decode(tokens)
    assert text.tokenizer.pipeline.token_to_id("<｜User｜>") not in tokens


def test_v4_has_fixed_words_for_effort_and_v32_has_none(tmp_path):
    question = [Message("user", "a")]
    v4 = load_model_text(deepseek_folder(tmp_path, "v4"))
    for effort, words in (None, ""), ("medium", ""), ("high", V4_HIGH_EFFORT), ("max", V4_MAX_EFFORT):
        assert render(v4, question, reasoning_effort=effort) == f"{BOS}{words}<｜User｜>a<｜Assistant｜><think>"
    v32 = load_model_text(deepseek_folder(tmp_path, "v3.2"))
    for text in v4, v32:
        assert render(text, question, reasoning_effort="none") == f"{BOS}<｜User｜>a<｜Assistant｜></think>"
    assert render(v32, question, reasoning_effort="high") == render(v32, question)
    with pytest.raises(RequestError, match="reasoning_effort"):
        render(v4, question, reasoning_effort=50)


def test_v32_goes_on_thinking_after_results(tmp_path):
    text = load_model_text(deepseek_folder(tmp_path, "v3.2"))
    messages = [Message("user", "a"), Message("assistant", "", tool_calls=[ToolCall("f", {})]), Message("tool", "1")]
    rendered = render(text, messages)
    assert rendered.endswith(f"{EOS}\n\n<function_results>\n<result>1</result>\n</function_results>\n\n<think>")
    assert text.chat_format.reply_form(Conversation(messages), rendered).reasoning == "open"
