"""DSML, the markup in which the models call tools."""

import json
from typing import Any

from baton.chat.calls.formats import CallFormat, Elements, Tag
from baton.chat.conversation import ToolCall

DSML = "｜DSML｜"

_WRAPPERS = ("function_calls", "tool_calls", "calls")


def dsml_format(wrapper: str, space: str = "") -> CallFormat:
    """The generations differ in the wrapper's name, and in a space before every tag's. Models mix them up."""

    def tag(layout: str, *names: str) -> Tag:
        return tuple(dict.fromkeys(layout.format(DSML + gap + name) for name in names for gap in (space, "", " ")))

    elements = Elements(
        call=tag("<{}", "invoke"),
        call_end=tag("</{}>", "invoke"),
        parameter=tag("<{}", "parameter"),
        parameter_end=tag("</{}>", "parameter"),
        name_attribute=' name="{}"',
        marks_strings=True,
    )
    opening, closing = (tag(layout, wrapper, *_WRAPPERS) for layout in ("<{}>", "</{}>"))
    return CallFormat(opening=opening, closing=closing, elements=elements, shared_wrapper=True)


def write_calls(dsml: CallFormat, calls: list[ToolCall]) -> str:
    elements, lines = dsml.elements, [dsml.opening[0]]
    for call in calls:
        parameters = "\n".join(_write_parameter(elements, name, value) for name, value in call.arguments.items())
        lines += [elements.call_tag(call.name), parameters, elements.call_end[0]]
    return "\n".join([*lines, dsml.closing[0]])


def write_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_parameter(elements: Elements, name: str, value: Any) -> str:
    is_string = isinstance(value, str)
    return (
        elements.parameter_tag(name, is_string)
        + (value if is_string else write_json(value))
        + elements.parameter_end[0]
    )
