import json
import random

import pytest

from baton.chat.conversation import Conversation, Message, Parsed, ToolCall
from baton.chat.deepseek_v41.dsml import write_calls
from baton.chat.deepseek_v41.parser import DeepSeekV41Parser
from baton.chat.loading import load_model_text
from baton.errors import RequestError
from baton.router.api.chat_input import read_conversation
from baton.router.api.fields import Fields
from tests.chat.folders import TINY

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
CALLS = [ToolCall("find", {"text": ' a "b"\n<c> ', "limit": 3, "by": {"é": [True, None]}}), ToolCall("now", {})]
BLOCK = write_calls(CALLS)


@pytest.fixture(scope="module")
def text():
    return load_model_text(TINY)


def render(text, messages, **conversation):
    return text.chat_format.encoder.unshield(text.chat_format.render(Conversation(messages, **conversation)))


@pytest.mark.parametrize("checkpoint", ["deepseek-v4.1-tiny", "deepseek-v4.1-mini"])
@pytest.mark.parametrize(("case", "thinking"), [(1, True), (3, False), (4, False)])
def test_the_published_vectors(reference_data, checkpoint, case, thinking):
    text, vectors = (
        load_model_text(reference_data / "golden" / checkpoint),
        reference_data / "models/data/encoding/v4.1",
    )
    given = json.loads((vectors / f"test_input_{case}.json").read_text())
    body = given if isinstance(given, dict) else {"messages": given}
    for message in body["messages"]:
        message.pop("mask", None)  # for training
    conversation = read_conversation(Fields(body | {"chat_template_kwargs": {"thinking": thinking}}), "\n\n")
    # The vectors end with a finished reply, after which we open the next.
    expected = (
        (vectors / f"test_output_{case}.txt").read_text() + "<｜Assistant｜>" + ("<think>" if thinking else "</think>")
    )
    rendered = text.chat_format.render(conversation)
    assert rendered == expected
    assert text.chat_format.encoder.encode(rendered) == text.tokenizer.encode(expected)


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


def test_no_part_of_a_conversation_can_spell_a_control_token(text):
    def controls(words):
        call = ToolCall(words, {words: words, "list": [words]})
        reply = Message("assistant", words, reasoning_content=words, tool_calls=[call])
        messages = [Message("system", words), Message("user", words), reply, Message("tool", words)]
        rendered = text.chat_format.render(Conversation(messages, [{"name": "f", "description": words}]))
        tokens = text.chat_format.encoder.encode(rendered)
        assert text.tokenizer.decode(tokens).count(words) == 10
        return [token for token in tokens if token in text.tokenizer.added]

    assert controls("".join(added.content for added in text.tokenizer.added.values())) == controls("harmless")


def parse(reply, cuts, *, thinking=False, tools=True):
    parser, total = DeepSeekV41Parser(thinking=thinking, tools=tools), Parsed()
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        parsed = parser.feed(reply[start:end], last=end is None)
        total.content += parsed.content
        total.reasoning += parsed.reasoning
        total.tool_calls += parsed.tool_calls
    return total


def parse_however_cut(reply, **mode):
    whole = parse(reply, [], **mode)
    for cuts in [range(len(reply)), *([cut] for cut in range(len(reply) + 1))]:
        assert parse(reply, cuts, **mode) == whole
    return whole


def test_a_reply_is_taken_apart():
    assert parse_however_cut(f"so</think>Wait.\n\n{BLOCK}", thinking=True) == Parsed("Wait.", "so", CALLS)
    assert parse_however_cut(f"{BLOCK} done") == Parsed(" done", "", CALLS)
    assert parse_however_cut("cut off </thi", thinking=True) == Parsed("", "cut off </thi")
    assert parse_however_cut(f"a</think>\n\n{BLOCK}", tools=False) == Parsed(f"a</think>\n\n{BLOCK}")


@pytest.mark.parametrize(
    "block",
    [
        BLOCK[:60],
        BLOCK.replace(">3<", ">three<"),
        BLOCK.replace(">3<", ">NaN<"),
        BLOCK.replace('name="limit"', 'name="text"'),
        BLOCK.replace(' string="true"', ""),
        BLOCK.replace("</｜DSML｜ parameter>", "", 1),
        BLOCK.replace('name="find"', "find"),
        "<｜DSML｜ calls>\n</｜DSML｜ calls>",
        "<｜DSML｜ cal",
    ],
)
def test_a_malformed_call_comes_back_as_text(block):
    assert parse_however_cut(f"Wait.\n\n{block}") == Parsed(f"Wait.\n\n{block}")


def test_a_good_call_survives_a_later_bad_one():
    reply = BLOCK.replace('name="now"', "now")
    assert parse_however_cut(reply) == Parsed(reply[reply.index("\n<｜DSML｜ invoke now") :], "", CALLS[:1])


def test_damaged_replies_parse_alike_however_cut_and_lose_nothing():
    rng, intact = random.Random(0), f"a\n\n{BLOCK}\n\n{BLOCK}b"
    without_calls = 0
    for _ in range(1000):
        start, end = sorted(rng.sample(range(len(intact)), 2))
        reply = intact[:start] + rng.choice(["", "<", "\n\n", "</｜DSML｜ calls>"]) + intact[rng.choice([end, -1]) :]
        whole = parse(reply, [])
        assert parse(reply, sorted(rng.choices(range(len(reply)), k=20))) == whole
        if not whole.tool_calls:
            without_calls += 1
            assert whole.content == reply
    assert without_calls > 100
