"""DSML, the markup in which the models call tools."""

import json
import re
from functools import partial
from typing import Any

import msgspec

from baton.chat.conversation import Function, ToolCall
from baton.chat.lark import Lark, any_of
from baton.chat.parameters import Values, parameters_grammar

DSML = "｜DSML｜"


class Dsml:
    """The generations differ in the name of the block, and in a space before every tag's name."""

    def __init__(self, block: str, space: str = "") -> None:
        tag = DSML + space
        self.opening, self.block_closing = f"<{tag}{block}>", f"</{tag}{block}>"
        self.invoke, self.call_closing = f"<{tag}invoke", f"</{tag}invoke>"
        self.parameter, self.parameter_closing = f"<{tag}parameter", f"</{tag}parameter>"
        self._invoke_pattern = re.compile(rf'\s*{self.invoke} name="([^"]+)">')
        self._parameter_pattern = re.compile(rf'\s*{self.parameter} name="([^"]*)" string="(true|false)">')

    def write_calls(self, calls: list[ToolCall]) -> str:
        lines = [self.opening]
        for call in calls:
            parameters = "\n".join(self._write_parameter(name, value) for name, value in call.arguments.items())
            lines += [f'{self.invoke} name="{call.name}">', parameters, self.call_closing]
        return "\n".join([*lines, self.block_closing])

    def read_call(self, text: str, functions: dict[str, Function]) -> ToolCall | None:
        invoke = self._invoke_pattern.match(text)
        if invoke is None:
            return None
        *parameters, trailer = text[invoke.end() :].split(self.parameter_closing)
        arguments: dict[str, Any] = {}
        for parameter in parameters:
            opening = self._parameter_pattern.match(parameter)
            if opening is None or opening[1] in arguments or DSML in (value := parameter[opening.end() :]):
                return None
            try:
                arguments[opening[1]] = value if opening[2] == "true" else msgspec.json.decode(value)
            except (msgspec.DecodeError, RecursionError):
                return None
        return None if trailer.strip() else ToolCall(invoke[1], arguments)

    def call_grammar(self, lark: Lark, function: Function, strict: bool) -> str:
        head = lark.markup(f'\n{self.invoke} name="{function["name"]}">\n')
        parameters = parameters_grammar(lark, function, strict, partial(self._element_grammar, lark, strict))
        return f'{head} {parameters} "\\n"? {lark.markup(self.call_closing)}'

    def _element_grammar(self, lark: Lark, strict: bool, name: str, values: Values) -> str:
        opening = " ".join([lark.markup(f"{self.parameter} name="), lark.text(f'"{name}"') if name else r'/"\w+"/'])
        as_text, as_json = lark.text(' string="true">'), lark.text(' string="false">')
        # A value ends at the first DSML token, so that the model cannot write one inside it.
        texts = [lark.text_through(DSML, after="</")] if values.any_text else []
        options = [f"{as_text} {text}" for text in texts or [lark.markup(f"{text}</{DSML}") for text in values.texts]]
        if values.others:
            options.append(f"{as_json} {lark.json(values.schema(), strict)} {lark.markup(f'</{DSML}')}")
        return " ".join([opening, any_of(options), lark.text(self.parameter_closing.partition(DSML)[2] + "\n")])

    def _write_parameter(self, name: str, value: Any) -> str:
        is_string, text = ("true", value) if isinstance(value, str) else ("false", write_json(value))
        return f'{self.parameter} name="{name}" string="{is_string}">{text}{self.parameter_closing}'


def write_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
