"""Calls as each family of models was trained to write them."""

import json

from baton.chat.calls.formats import GLM_CALLS, JSON_CALLS, LLAMA3_CALLS, XML_CALLS
from baton.chat.conversation import ReplyForm, ToolCall
from baton.chat.deepseek.dsml import write_calls
from baton.chat.deepseek.formats import V4Format, V41Format

FORMATS = {
    "json": JSON_CALLS,
    "xml": XML_CALLS,
    "llama3": LLAMA3_CALLS,
    "v4": V4Format.dsml,
    "v4.1": V41Format.dsml,
    "glm": GLM_CALLS,
}

_SHIP = {
    "city": {"type": "string"},
    "boxes": {"type": "integer"},
    "by": {"type": "object"},
    "stops": {"type": "array"},
    "note": {"type": ["string", "null"]},
}


def form_of(name, reasoning="none", padded=False, parameters=None):
    ship = {"name": "ship", "parameters": parameters or {"type": "object", "properties": _SHIP}}
    return ReplyForm(reasoning, FORMATS[name], {"ship": ship, "now": {"name": "now"}}, padded)


def write(name, *calls):
    """Each call is a tool's name and its arguments."""
    if name == "llama3":
        return "; ".join(_json({"name": tool, "parameters": arguments}) for tool, arguments in calls)
    if name in ("json", "xml"):
        return "\n".join(f"<tool_call>\n{_body(name, *call)}\n</tool_call>" for call in calls)
    if name == "glm":
        return "".join(f"<tool_call>{_body(name, *call)}</tool_call>" for call in calls)
    return write_calls(FORMATS[name], [ToolCall(*call) for call in calls])


def _body(name, tool, arguments):
    if name == "json":
        return _json({"name": tool, "arguments": arguments})
    texts = {key: value if isinstance(value, str) else _json(value) for key, value in arguments.items()}
    if name == "glm":
        return tool + "".join(f"<arg_key>{key}</arg_key><arg_value>{text}</arg_value>" for key, text in texts.items())
    return f"<function={tool}>\n{''.join(_ELEMENT.format(*item) for item in texts.items())}</function>"


_ELEMENT = "<parameter={}>\n{}\n</parameter>\n"


def _json(value):
    return json.dumps(value, ensure_ascii=False)
