"""What a call's arguments come out as."""

import pytest

from tests.chat.replies import Parsed, parse, parse_however_split
from tests.chat.written_calls import FORMATS, form_of, write

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
DEFINITIONS = {"digit": {"enum": ["7", "8"]}, "a/b": STRING, "count": {"allOf": [INTEGER]}}


def arguments_of(name, reply, parameters=None):
    """As text, since True == 1."""
    parsed = parse_however_split(reply, form_of(name, parameters=parameters))
    ((_, arguments),) = parsed.calls
    assert parsed.content == ""
    return repr(arguments)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "007", "007"),
        (STRING, "null", "null"),
        (STRING, "", ""),
        (STRING, '{"a": 1}', '{"a": 1}'),
        (STRING, "\n  indented\n", "\n  indented\n"),
        ({"type": "string", "pattern": "7"}, '"7"', '"7"'),
        ({"type": "string", "format": "uri"}, '"7"', '"7"'),
        ({"type": "str"}, "7", "7"),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": ["string", "integer"]}, "3.10", "3.10"),
        ({"type": ["string", "integer"]}, "3", 3),
        ({"type": "string", "nullable": True}, "null", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"const": "None"}, {"type": "null"}]}, "None", "None"),
        ({"oneOf": [STRING, {"type": "array"}]}, "[WIP] fix", "[WIP] fix"),
        ({"oneOf": [STRING, {"type": "array"}]}, str(["a" * 50]), ["a" * 50]),
        ({"allOf": [{"type": ["string", "integer"]}, STRING]}, "7", "7"),
        ({"enum": [1, "2"]}, "2", "2"),
        ({"enum": [1, "2"]}, "1", 1),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, " 2 ", 2),
        (INTEGER, "seven", "seven"),
        (INTEGER, "NaN", "NaN"),
        ({"type": "object"}, "{'a': True, }", {"a": True}),
        ({"$ref": "#/$defs/digit"}, "7", "7"),
        ({"$ref": "#/$defs/a~1b"}, "7", "7"),
        ({"$ref": "#/$defs/count", "description": "How many"}, "7", 7),
        ({"$ref": "#/properties/a"}, "7", 7),
        ({"$ref": 5, "type": {}, "anyOf": "x", "enum": 1}, "7", 7),
        ({}, "[1]", [1]),
    ],
)
def test_the_schema_gives_unquoted_text_its_type(schema, text, value):
    parameters = {"properties": {"a": schema}, "$defs": DEFINITIONS}
    assert arguments_of("xml", write("xml", ("ship", {"a": text})), parameters) == repr({"a": value})


@pytest.mark.parametrize(
    "parameters",
    [
        {"allOf": [{"properties": {"kind": STRING}}, {"properties": {"a": STRING}}]},
        {"additionalProperties": STRING},
        {"anyOf": [{"properties": {"b": INTEGER}}, {"properties": {"a": STRING}}]},
        {"oneOf": [{"properties": {"kind": {"const": kind}, "a": a}} for kind, a in (("n", INTEGER), ("s", STRING))]},
    ],
)
def test_a_parameter_is_found_wherever_the_schema_declares_it(parameters):
    arguments = {"kind": "s", "a": "7"}
    assert arguments_of("xml", write("xml", ("ship", arguments)), parameters) == repr(arguments)


@pytest.mark.parametrize("name", ["json", "llama3", "v4"])
def test_a_marked_type_yields_only_to_a_schema_that_rules_it_out(name):
    written = {"city": 90210, "boxes": "2", "stops": '["a"]', "note": "null", "other": "7"}
    meant = {"city": "90210", "boxes": 2, "stops": ["a"], "note": "null", "other": "7"}
    assert arguments_of(name, write(name, ("ship", written))) == repr(meant)
    unfit = {"city": None, "boxes": "two"}
    assert arguments_of(name, write(name, ("ship", unfit))) == repr(unfit)


@pytest.mark.parametrize("name", FORMATS)
def test_a_value_may_hold_any_of_the_format_s_tags(name):
    call_format, example = FORMATS[name], write(name, ("other", {"x": "1", "y": "2"}))
    elements = call_format.elements
    tags = [
        *call_format.closing[:1],
        call_format.opening[0],
        elements.parameter_end[0],
        elements.call_end[0],
        "</think>",
    ]
    ending = "\n".join([elements.parameter_end[0], elements.call_end[0], *call_format.closing[:1]])
    texts = [layout.format(tag) for tag in [*tags, ending] for layout in ("{}", "a {} b", "a\n{}\nb")]
    for text in [*texts, f"Like so:\n{example}\nSee?"]:
        arguments = {"city": text, "stops": [text], "boxes": 1}
        assert arguments_of(name, write(name, ("ship", arguments))) == repr(arguments)
        assert arguments_of(name, write(name, ("ship", {"city": text}))) == repr({"city": text})


@pytest.mark.parametrize("name", FORMATS)
def test_arguments_that_are_wrapped_twice(name):
    inner = {"city": "Riga", "boxes": 3}
    for wrapped in {"arguments": inner}, {"parameters": inner}, {"arguments": '{"city": "Riga", "boxes": "3"}'}:
        assert arguments_of(name, write(name, ("ship", wrapped))) == repr(inner)
    declared, free = {"properties": {"arguments": {"type": "object"}}}, {"type": "object"}
    for arguments, parameters in [
        ({"arguments": inner}, declared),
        ({"arguments": inner}, {"$ref": "#/$defs/run", "$defs": {"run": declared}}),
        ({"arguments": inner}, free),
        ({"arguments": inner, "boxes": 1}, None),
        ({"arguments": "-v"}, None),
    ]:
        assert arguments_of(name, write(name, ("ship", arguments)), parameters) == repr(arguments)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('{"city": "a\tb\n"}', {"city": "a\tb\n"}),
        (r'{"city": "\d+ C:\users \u00e9 it\'s"}', {"city": r"\d+ C:\users é it's"}),
        (r'{"city": "\ud83d\ude42 \ud83d \ude42"}', {"city": "🙂 \ufffd \ufffd"}),
        ("{'city': 'a \"b\"', 'stops': [True, None,],}", {"city": 'a "b"', "stops": [True, None]}),
        ('{ city : "a" ,\n by: {deep: [[], {}]} }', {"city": "a", "by": {"deep": [[], {}]}}),
        (r'"{\"boxes\": 2}"', {"boxes": 2}),
    ],
)
def test_loose_json(written, arguments):
    assert arguments_of("json", f'<tool_call>\n{{"name": "ship", "arguments": {written}}}\n</tool_call>') == repr(
        arguments
    )


@pytest.mark.parametrize(
    "body",
    [
        "<parameter='city'>Cork</parameter><parameter name=\"boxes\">2</parameter></function>",
        "<parameter=city>\nCork\n<parameter=boxes>\n2\n</function>\n</tool_call>",
        "<parameter=city>\nCork\n</parameter>\n<parameter=boxes>\n2\n</parameter>\n</tool_call>",
        "<parameter=city>\nCork\n</parameter>\n<parameter=boxes>\n2\n</parameter>",
        '{"city": "Cork", "boxes": 2}\n</function>\n</tool_call>',
        '{"city": "Cork", "boxes": 2\n</function>\n</tool_call>',
    ],
)
def test_loose_elements(body):
    assert arguments_of("xml", f"<tool_call>\n<function=ship>\n{body}") == repr({"city": "Cork", "boxes": 2})


def test_a_garbled_call_keeps_its_text_and_spares_the_next():
    garbled = '<tool_call>\n{"name": "ship", "arguments": {"boxes": 2 or 3}}\n</tool_call>\n'
    expected = Parsed(calls=[("ship", '{"boxes": 2 or 3}}\n'), ("now", {})])
    assert parse_however_split(garbled + write("json", ("now", {})), form_of("json")) == expected


def test_no_depth_of_nesting_overflows_the_stack():
    reply = f'<tool_call>\n{{"name": "ship", "arguments": {{"stops": {"[" * 5000}'
    (call,) = parse([reply], form_of("json")).calls
    assert call == ("ship", '{"stops": ' + "[" * 5000)
