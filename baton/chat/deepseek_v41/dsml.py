"""DSML, the markup in which the model is told of tools and calls them."""

import json
import re
from typing import Any

import msgspec

from baton.chat.conversation import ToolCall

DSML = "｜DSML｜"
CALLS_OPEN, CALLS_CLOSE = f"<{DSML} calls>", f"</{DSML} calls>"
INVOKE_CLOSE = f"</{DSML} invoke>"
_PARAMETER_CLOSE = f"</{DSML} parameter>"
_INVOKE_OPEN = re.compile(rf'\s*<{DSML} invoke name="([^"]+)">')
_PARAMETER_OPEN = re.compile(rf'\s*<{DSML} parameter name="([^"]*)" string="(true|false)">')

# The model was trained on exactly these words.
_TOOLS_PREAMBLE = f"""## Tools

You have access to a set of tools to help answer the user's question. \
You can invoke tools by writing a "{CALLS_OPEN}" block like the following:

{CALLS_OPEN}
<{DSML} invoke name="$TOOL_NAME">
<{DSML} parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE{_PARAMETER_CLOSE}
...
{INVOKE_CLOSE}
<{DSML} invoke name="$TOOL_NAME2">
...
{INVOKE_CLOSE}
{CALLS_CLOSE}

String parameters should be specified as is and set `string="true"`. \
For all other types (numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), \
you MUST output your complete reasoning inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

"""
_TOOLS_CLOSING = (
    "\n\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.\n"
)


def write_tools(functions: list[dict[str, Any]]) -> str:
    return _TOOLS_PREAMBLE + "\n".join(map(_json, functions)) + _TOOLS_CLOSING


def write_calls(calls: list[ToolCall]) -> str:
    lines = [CALLS_OPEN]
    for call in calls:
        parameters = "\n".join(_write_parameter(name, value) for name, value in call.arguments.items())
        lines += [f'<{DSML} invoke name="{call.name}">', parameters, INVOKE_CLOSE]
    return "\n".join([*lines, CALLS_CLOSE])


def read_call(text: str) -> ToolCall | None:
    """Read an invoke element, given without its closing tag. None if it is malformed."""
    invoke = _INVOKE_OPEN.match(text)
    if invoke is None:
        return None
    *parameters, trailer = text[invoke.end() :].split(_PARAMETER_CLOSE)
    arguments: dict[str, Any] = {}
    for parameter in parameters:
        opening = _PARAMETER_OPEN.match(parameter)
        if opening is None or opening[1] in arguments or DSML in (value := parameter[opening.end() :]):
            return None
        try:
            arguments[opening[1]] = value if opening[2] == "true" else msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError):
            return None
    return None if trailer.strip() else ToolCall(invoke[1], arguments)


def _write_parameter(name: str, value: Any) -> str:
    is_string, text = ("true", value) if isinstance(value, str) else ("false", _json(value))
    return f'<{DSML} parameter name="{name}" string="{is_string}">{text}{_PARAMETER_CLOSE}'


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
