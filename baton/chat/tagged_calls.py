"""The two ways in which templates write a call between <tool_call> tags."""

import json
import re
from functools import partial
from typing import Any

import msgspec

from baton.chat.conversation import Function, ToolCall
from baton.chat.lark import Lark, any_of
from baton.chat.parameters import Values, parameter_values, parameters_grammar

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*)", re.DOTALL)
_PARAMETER_CLOSE = "</parameter>"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # templates print these with str()
_TYPE_NAMES: dict[type, tuple[str, ...]] = {
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("integer", "number"),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}


class _Tagged:
    opening, call_closing, block_closing = CALL_OPEN, CALL_CLOSE, ""


class _JsonCall(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: dict[str, Any] = {}


class JsonCalls(_Tagged):
    """Hermes, Qwen2.5 and Qwen3: a JSON object with the name and the arguments."""

    def read_call(self, text: str, functions: dict[str, Function]) -> ToolCall | None:
        try:
            call = msgspec.json.decode(text, type=_JsonCall)
        except (msgspec.DecodeError, RecursionError):
            return None
        return ToolCall(call.name, call.arguments) if call.name else None

    def call_grammar(self, lark: Lark, function: Function, strict: bool) -> str:
        schema = function.get("parameters", {"additionalProperties": False}) | {"type": "object"}
        head = f'\n{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "arguments": '
        return " ".join([lark.text(head), lark.json(schema, strict), lark.markup("}\n" + CALL_CLOSE)])


class XmlCalls(_Tagged):
    """Qwen3.5 and Qwen3-Coder: an element for each argument. Only the tool's schema tells "1" from 1."""

    def read_call(self, text: str, functions: dict[str, Function]) -> ToolCall | None:
        function = _FUNCTION.fullmatch(text)
        if function is None:
            return None
        root = functions.get(function[1], {}).get("parameters", {})
        *elements, trailer = function[2].split(_PARAMETER_CLOSE)
        arguments: dict[str, Any] = {}
        for element in elements:
            parameter = _PARAMETER.fullmatch(element)
            if parameter is None or parameter[1] in arguments or "\n<parameter=" in parameter[2]:
                return None
            values = parameter_values(root.get("properties", {}).get(parameter[1], True), root, strict=True)
            arguments[parameter[1]] = _typed(parameter[2].removesuffix("\n"), values)
        return None if trailer.strip() else ToolCall(function[1], arguments)

    def call_grammar(self, lark: Lark, function: Function, strict: bool) -> str:
        parameters = parameters_grammar(lark, function, strict, partial(_element_grammar, lark, strict))
        head = lark.text(f"\n<function={function['name']}>\n")
        return " ".join([head, parameters, lark.markup(f"</function>\n{CALL_CLOSE}")])


def _element_grammar(lark: Lark, strict: bool, name: str, values: Values) -> str:
    opening = lark.text(f"<parameter={name}>\n") if name else r'"<parameter=" /\w+/ ">\n"'
    closing = f"\n{_PARAMETER_CLOSE}"
    if values.any_text:  # which covers every other value
        text = lark.text_through(_PARAMETER_CLOSE, after="\n")
        return f'{opening} {text} "\\n"'
    options = [lark.text(text + closing) for text in values.texts]
    if values.others:
        options.append(f"{lark.json(values.schema(), strict)} {lark.text(closing)}")
    return f'{opening} {any_of(options)} "\\n"'


def _typed(text: str, values: Values) -> Any:
    """What the text means as JSON, if the parameter may be of that type. Otherwise the text itself."""
    if text in values.texts:
        return text
    try:
        value = msgspec.json.decode(_PYTHON_WORDS.get(text.strip(), text))
    except (msgspec.DecodeError, RecursionError):
        return text
    names = _TYPE_NAMES[type(value)]
    return value if any(other.get("type", names[0]) in names for other in values.others) else text
