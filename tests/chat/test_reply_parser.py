"""Where reasoning ends, and what counts as a call."""

import pytest

from baton.chat.constraints import Constraints
from baton.chat.conversation import ReplyForm
from baton.chat.events import CallArguments, ContentText, ReasoningText
from tests.chat.replies import Parsed, parse, parse_however_split
from tests.chat.written_calls import FORMATS, form_of, write

SHIP = ("ship", {"city": ' a "b"\n<c> ', "boxes": 3, "by": {"é": [True, None]}})
NOW = ("now", {})

every_format = pytest.mark.parametrize("name", FORMATS)
wrapped_formats = pytest.mark.parametrize("name", [each for each in FORMATS if each != "llama3"])


@every_format
def test_a_reply_is_taken_apart(name):
    calls = write(name, SHIP, NOW)
    assert parse_however_split(f"so</think>Wait.\n\n{calls}", form_of(name, "open")) == Parsed(
        "Wait.", "so", [SHIP, NOW]
    )
    assert parse_however_split(f"{calls}\nDone.", form_of(name)) == Parsed("\nDone.", "", [SHIP, NOW])
    assert parse_however_split(f"a</think>{calls}", ReplyForm()) == Parsed(f"a</think>{calls}")


@pytest.mark.parametrize(
    ("reasoning", "reply", "expected"),
    [
        ("open", "never closed </thi", Parsed("", "never closed </thi")),
        ("open", "so\n</think>\n\nHi\n", Parsed("Hi\n", "so")),
        ("open", "<think>\nopened again\n</think>Hi", Parsed("Hi", "opened again")),
        ("optional", "<think>\na\n\nb\n</think>\n\nHi", Parsed("Hi", "a\n\nb")),
        ("optional", "\n<think>\n\n</think>\n\nHi", Parsed("Hi")),
        ("optional", "\nHi <think>a</think>", Parsed("\nHi <think>a</think>")),
        ("optional", "<thin", Parsed("<thin")),
    ],
)
def test_reasoning_in_a_template_s_layout(reasoning, reply, expected):
    assert parse_however_split(reply, ReplyForm(reasoning, padded=True)) == expected


def test_reasoning_tokens_are_counted_without_the_tags():
    assert parse(["<think>", "a", "b", "c", "</think>", "d"], ReplyForm("optional")).reasoning_tokens == 3
    assert parse(["a", "b"], ReplyForm("optional")).reasoning_tokens == 0


@wrapped_formats
@pytest.mark.parametrize("ending", ["", "\n", "\n</think>", "</think>\n\n"])
def test_calls_that_end_the_reasoning_and_the_reply_count(name, ending):
    reply = f"So.\n{write(name, SHIP, NOW)}{ending}"
    assert parse_however_split(reply, form_of(name, "open")) == Parsed("", "So.", [SHIP, NOW])


@every_format
def test_a_call_that_reasoning_drafts_is_reasoning(name):
    form, call = form_of(name, "open"), write(name, SHIP)
    for draft in f"I could:\n{call}", f"I could:\n{call}\nBut no.", f"I could:\n{call[: len(call) // 2]} or not":
        assert parse_however_split(f"{draft}</think>No.", form) == Parsed("No.", draft)
        assert parse_however_split(f"{draft}</think>{write(name, NOW)}", form) == Parsed("", draft, [NOW])


@every_format
@pytest.mark.parametrize(
    "layout", ["Like this:\n```\n{}\n```", "Write `{}` there.", "Like this:\n````xml\n{}\n````\nSee?"]
)
def test_a_call_that_prose_quotes_is_prose(name, layout):
    prose = layout.format(write(name, NOW).replace("\n", "") if "`{" in layout else write(name, SHIP))
    assert parse_however_split(prose, form_of(name)) == Parsed(prose)
    assert parse_however_split(f"{prose}\n\n{write(name, SHIP)}", form_of(name)) == Parsed(prose, "", [SHIP])


@pytest.mark.parametrize(
    ("name", "prose"),
    [
        ("xml", "Use <tool_call> and </tool_call>, with <function=ship> inside."),
        ("xml", "It ends with\n<tool_call>"),
        ("xml", "<function=ship> is the tag"),
        ("xml", "<function=stranger>\n</function>"),
        ("xml", "Such as <function=ship><parameter=city> and so on."),
        ("xml", "Such as <tool_call><function=now></function></tool_call>, for one."),
        ("xml", "<tool_call>\n<function=example_name>\n</function>\n</tool_call>\nis the layout."),
        ("json", '<tool_call>\n{"name": <the name>, "arguments": <the arguments>}\n</tool_call>'),
        ("json", '<tool_call>\n{"name": "ship", "arguments": {...}}\n</tool_call>'),
        ("json", '<tool_call>\n{"name": "which one?", "arguments": {}}\n</tool_call>'),
        ("json", '<tool_call>{"name": "ship", "arguments": [1]}</tool_call>'),
        ("json", "int main() {\n{\n  return 0;\n}\n}\n"),
        ("json", '{"name": "now", "arguments": {}}\nwould be the call.'),
        ("v4.1", "<｜DSML｜ calls>\n</｜DSML｜ calls>"),
        ("v4", "The <｜DSML｜invoke tag takes a name."),
        ("glm", "Use <tool_call> and </tool_call>, with <arg_key> inside."),
        ("glm", "<tool_call>{function-name}<arg_key>{key}</arg_key></tool_call>"),
        ("llama3", '{"name": "ship"}'),
        ("llama3", '{"name": "Harbour", "parameters": {"depth": 4}}'),
        ("llama3", 'Send {"name": "now", "parameters": {}}'),
    ],
)
def test_prose_that_mentions_a_tag_stays_whole(name, prose):
    assert parse_however_split(prose, form_of(name)) == Parsed(prose)
    assert parse_however_split(f"{prose}</think>Hi", form_of(name, "open")) == Parsed("Hi", prose)
    assert parse_however_split(f"{prose}\n{write(name, NOW)}", form_of(name)).calls == [NOW]


@pytest.mark.parametrize("prose", ["A <tool_call> tag", "A <function= tag", '\n{"name": "Har', '\n{"title": "'])
def test_prose_keeps_flowing_after_a_mention(prose):
    pieces = [prose, *[" word"] * 20]
    assert parse(pieces, form_of("xml")).steps_with(ContentText) >= 20
    assert parse(pieces, form_of("xml", "open")).steps_with(ReasoningText) >= 20


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("xml", "<function=now>\n</function>"),
        ("xml", "<tool_call>\n<function=now>\n</function>"),
        ("xml", "<tool_call>\n<function=now>\n</tool_call>"),
        ("xml", '<tool_call><function name="now"></function></function></tool_call>\n</tool_call>'),
        ("xml", '{"name": "now", "arguments": {}}\n</tool_call>'),
        ("json", "<tool_call>\n<function=now>\n</function>\n</tool_call>"),
        ("json", '{"name": "now", "arguments": {}}\n</tool_call>'),
        ("json", '<tool_call>\n{"name": "now"}\n</tool_call>'),
        ("json", '<tool_call>\n{"name": "now", "arguments": null}'),
        ("json", '<tool_call>\n{"arguments": {}, "name": "now"}\n</tool_call>'),
        ("json", '<tool_call>\n{"name": "now", "arguments": "{}", "id": 1}}\n</tool_call>'),
        ("json", '<tool_call>\n```json\n{"name": "now", "arguments": {}}\n```\n</tool_call>'),
        ("json", "<tool_call>[{'name': 'now', 'parameters': {}}]</tool_call>"),
        ("json", '<tool_call>\n{"name": "now", "arguments": {}\n</tool_call>'),
        ("v4", '<｜DSML｜ calls>\n<｜DSML｜ invoke name="now">\n</｜DSML｜ invoke>\n</｜DSML｜ calls>'),
        ("v4.1", '<｜DSML｜invoke name="now">\n</｜DSML｜invoke>'),
        ("llama3", ' {"type": "function", "name": "now", "parameters": {}}'),
        ("llama3", '<|python_tag|>{"name": "now", "arguments": {}};'),
        ("llama3", "<function=now>{}</function>"),
        ("glm", "<tool_call>\nnow\n</tool_call>"),
        ("glm", "<tool_call>now{}</tool_call>"),
    ],
)
def test_a_call_with_a_faulty_wrapper_counts(name, reply):
    parsed = parse_however_split(reply, form_of(name))
    assert (parsed.content.strip(), parsed.calls) == ("", [NOW])


@wrapped_formats
def test_a_call_to_an_unknown_tool_reaches_the_client(name):
    assert parse_however_split(write(name, ("sail", {"to": "Cork"})), form_of(name)).calls == [("sail", {"to": "Cork"})]


def test_llama_s_tag_is_not_shown_before_code():
    assert parse_however_split("<|python_tag|>print(1)", form_of("llama3")) == Parsed("print(1)")


@every_format
def test_a_reply_that_is_cut_anywhere_leaks_no_markup(name):
    lead = "" if name == "llama3" else "Wait.\n\n"
    reply = f"<think>\nSo.\n</think>\n\n{lead}{write(name, SHIP, NOW)}"
    for end in range(len(reply) + 1):
        parsed = parse(reply[:end], form_of(name, "optional", padded=True), cut=True)
        assert lead.startswith(parsed.content) and "So.".startswith(parsed.reasoning)
        assert all(call in (SHIP, NOW) or "</" not in call[1] for call in parsed.calls)
    assert parsed.calls == [SHIP, NOW]


@wrapped_formats
def test_a_call_that_is_cut_inside_reasoning_leaks_no_markup(name):
    reply = f"So.\n{write(name, SHIP)}"
    for end in range(4, len(reply)):
        parsed = parse([reply[:end]], form_of(name, "open"), cut=True)
        assert (parsed.content, parsed.reasoning.strip(), parsed.calls) == ("", "So.", [])


def test_a_code_block_that_is_cut_keeps_its_text():
    reply = "```\n<tool_call>\n<function=ship>\n<parameter=city>\nCo"
    assert parse_however_split(reply, form_of("xml"), cut=True) == Parsed(reply)


@every_format
def test_arguments_stream_as_they_come(name):
    for arguments in {"city": "x" * 99}, {"stops": ["x" * 99]}, {"note": "x" * 140}:
        assert parse(write(name, ("ship", arguments)), form_of(name)).steps_with(CallArguments) >= 99


@pytest.mark.parametrize(
    "constraints",
    [
        Constraints(strict_tools=frozenset({"ship"})),
        Constraints(allowed_tools=frozenset({"now"})),
        Constraints(regex=".*"),
    ],
    ids=["strict", "not allowed", "shaped content"],
)
def test_a_call_that_slips_past_the_grammar_is_no_call(constraints):
    bare = "<function=ship>\n<parameter=boxes>\nmany\n</parameter>\n</function>"
    assert parse_however_split(bare, form_of("xml")).calls == [("ship", {"boxes": "many"})]
    assert parse_however_split(bare, form_of("xml"), constraints=constraints) == Parsed(bare)


def test_a_second_call_does_not_count_where_one_is_allowed():
    reply = "<function=now>\n</function>\n" * 2
    assert parse_however_split(reply, form_of("xml"), constraints=Constraints(one_call=True)).calls == [NOW]
