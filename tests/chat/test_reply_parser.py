import random

import pytest

from baton.chat.conversation import Conversation, Message, ReplyForm, ToolCall
from baton.chat.deepseek.formats import V4Format, V32Format, V41Format
from baton.chat.loading import load_model_text
from baton.chat.reply_parser import Parsed, ReplyParser
from baton.chat.tagged_calls import JsonCalls, XmlCalls
from tests.chat.folders import JSON_CALL, XML_CALL, tool_folder

CALLS = [ToolCall("find", {"text": ' a "b"\n<c> ', "limit": 3, "by": {"é": [True, None]}}), ToolCall("now", {})]
BLOCK = V41Format.dsml.write_calls(CALLS)
DSML = ReplyForm(syntax=V41Format.dsml)


def parse(reply, cuts, form):
    parser, total = ReplyParser(form), Parsed()
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        parsed = parser.feed(reply[start:end], last=end is None)
        total.content += parsed.content
        total.reasoning += parsed.reasoning
        total.tool_calls += parsed.tool_calls
    return total


def parse_however_cut(reply, form=DSML):
    whole = parse(reply, [], form)
    for cuts in [range(len(reply)), *([cut] for cut in range(len(reply) + 1))]:
        assert parse(reply, cuts, form) == whole
    return whole


@pytest.fixture(params=[V32Format, V4Format, V41Format, JSON_CALL, XML_CALL], ids=["v32", "v4", "v41", "json", "xml"])
def written(request, tmp_path):
    """A syntax, and CALLS as its format writes them."""
    if not isinstance(request.param, str):
        return request.param.dsml, "\n\n" + request.param.dsml.write_calls(CALLS)
    chat_format = load_model_text(tool_folder(tmp_path, request.param)).chat_format
    conversation = Conversation([Message("assistant", "", tool_calls=CALLS)], [{"name": "find"}])
    rendered = chat_format.render(conversation)
    return chat_format.reply_form(conversation, rendered).syntax, rendered.split("[assistant]")[1].split("<｜end")[0]


def test_a_reply_is_taken_apart(written):
    syntax, calls = written
    assert parse_however_cut(f"so</think>Wait.{calls}", ReplyForm("open", syntax)) == Parsed("Wait.", "so", CALLS)
    assert parse_however_cut(f"{calls.lstrip()} done", ReplyForm("none", syntax)) == Parsed(" done", "", CALLS)
    assert parse_however_cut(f"a</think>{calls}", ReplyForm()) == Parsed(f"a</think>{calls}")


@pytest.mark.parametrize(
    ("reasoning", "reply", "expected"),
    [
        ("open", "cut off </thi", Parsed("", "cut off </thi")),
        ("open", "so\n</think>\n\nHi\n", Parsed("Hi\n", "so")),
        ("optional", "<think>\na\n\nb\n</think>\n\nHi", Parsed("Hi", "a\n\nb")),
        ("optional", "<think>\n\n</think>\n\nHi", Parsed("Hi")),
        ("optional", "\nHi <think>a</think>", Parsed("\nHi <think>a</think>")),
        ("optional", "<thin", Parsed("<thin")),
    ],
)
def test_reasoning_in_a_template_s_layout(reasoning, reply, expected):
    assert parse_however_cut(reply, ReplyForm(reasoning, padded=True)) == expected


@pytest.mark.parametrize(
    ("syntax", "block"),
    [
        *(
            (V41Format.dsml, block)
            for block in (
                BLOCK[:60],
                BLOCK.replace(">3<", ">three<"),
                BLOCK.replace(">3<", ">NaN<"),
                BLOCK.replace('name="limit"', 'name="text"'),
                BLOCK.replace(' string="true"', ""),
                BLOCK.replace("</｜DSML｜ parameter>", "", 1),
                BLOCK.replace('name="find"', "find"),
                "<｜DSML｜ calls>\n</｜DSML｜ calls>",
                "<｜DSML｜ cal",
            )
        ),
        (JsonCalls(), '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (JsonCalls(), '<tool_call>{"name": "f", "parameters": {}}</tool_call>'),
        (JsonCalls(), '<tool_call>{"name": "f"'),
        (XmlCalls(), "<tool_call><function=f><parameter=a>1</function></tool_call>"),
        (XmlCalls(), "<tool_call><function=f><parameter=a>1\n<parameter=b>2</parameter></function></tool_call>"),
    ],
)
def test_a_malformed_call_comes_back_as_text(syntax, block):
    assert parse_however_cut(f"Wait.\n\n{block}", ReplyForm(syntax=syntax)) == Parsed(f"Wait.\n\n{block}")


def test_a_good_call_survives_a_later_bad_one():
    reply = BLOCK.replace('name="now"', "now")
    assert parse_however_cut(reply) == Parsed(reply[reply.index("\n<｜DSML｜ invoke now") :], "", CALLS[:1])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '"7"', '"7"'),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "seven", "seven"),
        ({"$ref": "#/$defs/digit"}, "7", "7"),
        ({"$ref": "#/properties/a"}, "7", 7),
    ],
)
def test_the_schema_gives_an_xml_argument_its_type(schema, text, value):
    parameters = {"properties": {"a": schema}, "$defs": {"digit": {"enum": ["7", "8"]}}}
    call = f"<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>"
    assert XmlCalls().read_call(call, {"f": {"parameters": parameters}}) == ToolCall("f", {"a": value})


def test_damaged_replies_parse_alike_however_cut_and_lose_nothing(written):
    syntax, calls = written
    rng, intact = random.Random(0), f"a{calls}{calls}b"
    splinters = ["", "<", "\n\n", "</think>", "[" * 2000, syntax.opening, syntax.call_closing, syntax.block_closing]
    without_calls = 0
    for _ in range(400):
        start, end = sorted(rng.sample(range(len(intact)), 2))
        reply = intact[:start] + rng.choice(splinters) + intact[rng.choice([end, -1]) :]
        cuts = sorted(rng.choices(range(len(reply)), k=20))
        thinking = ReplyForm(rng.choice(["open", "optional"]), syntax, padded=rng.random() < 0.5)
        assert parse(reply, cuts, thinking) == parse(reply, [], thinking)
        whole = parse(reply, [], ReplyForm(syntax=syntax))
        assert parse(reply, cuts, ReplyForm(syntax=syntax)) == whole
        if not whole.tool_calls:
            without_calls += 1
            assert whole.content == reply
    assert without_calls > 20
