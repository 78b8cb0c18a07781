"""Reads the messages, tools and chat options of a request."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from baton.chat.conversation import Conversation, Message, Speaker, ToolCall
from baton.errors import RequestError
from baton.router.api.fields import Fields
from baton.router.api.json_input import read_object
from baton.router.api.limits import MAX_MESSAGES, MAX_TOOLS

_ToolName = Annotated[str, Meta(pattern=r"^[\w.:/-]+\Z", max_length=256)]


def read_conversation(request: Fields, part_separator: str) -> Conversation:
    messages = [_read_message(message, part_separator) for message in request.sections("messages", MAX_MESSAGES)]
    if not messages:
        raise RequestError("messages", "must hold at least one message")
    tools = _read_tools(request)
    choice = request.take("tool_choice", Any, "auto")
    if choice == "none":
        tools = []
        for message in messages:
            message.tools = []
    elif choice != "auto":
        raise RequestError("tool_choice", 'a call cannot be forced; use "auto" or "none"')
    if not request.take("parallel_tool_calls", bool, True) and tools:
        raise RequestError("parallel_tool_calls", "is not supported, except as true")

    given = request.take("chat_template_kwargs", dict, {})
    options = {name: value for name, value in given.items() if value is not None}
    if "thinking" in request:
        thinking = request.section("thinking")
        enabled = thinking.require("type", Literal["enabled", "disabled"]) == "enabled"
        thinking.finish()
        if options.setdefault("enable_thinking", enabled) != enabled:
            raise RequestError("thinking", "contradicts chat_template_kwargs.enable_thinking")
    return Conversation(messages, tools, request.take("reasoning_effort", str | int), options)


def _read_message(fields: Fields, part_separator: str) -> Message:
    role = fields.require("role", Literal[Speaker, "developer"])
    content = fields.take("content", str | list, "") if role == "assistant" else fields.require("content", str | list)
    if isinstance(content, list):
        parts = (Fields(part, f"{fields.path('content')}[{index}]") for index, part in enumerate(content))
        content = part_separator.join(map(_read_text_part, parts))
    message = Message("system" if role == "developer" else role, content, name=fields.take("name", str, ""))
    match message.role:
        case "system":
            message.tools = _read_tools(fields)
        case "user":
            message.task = fields.take("task", str, "")
        case "assistant":
            message.reasoning_content = fields.take("reasoning_content", str, fields.take("reasoning", str, ""))
            message.tool_calls = [_read_call(call) for call in fields.sections("tool_calls", MAX_TOOLS)]
        case "tool":
            message.tool_call_id = fields.take("tool_call_id", str, "")
    fields.finish({"annotations": [], "tool_calls": []})
    return message


def _read_text_part(part: Fields) -> str:
    if part.require("type", str) != "text":
        raise RequestError(part.path("type"), 'only "text" parts are supported, not images, audio or files')
    text = part.require("text", str)
    part.finish()
    return text


def _read_call(fields: Fields) -> ToolCall:
    call_id = fields.take("id", str, "")
    fields.take("index", int)  # left by clients that join streamed chunks
    function = fields.section("function")
    name = function.require("name", str)
    arguments = function.take("arguments", str | dict) or {}
    if isinstance(arguments, str):
        arguments = read_object(arguments.encode(), function.path("arguments"))
    function.finish()
    fields.finish({"type": "function"})
    return ToolCall(name, arguments, call_id)


def _read_tools(owner: Fields) -> list[dict[str, Any]]:
    functions: dict[str, dict[str, Any]] = {}
    for tool in owner.sections("tools", MAX_TOOLS):
        function = tool.section("function")
        tool.finish({"type": "function"})
        name = function.require("name", _ToolName)
        if name in functions:
            raise RequestError(function.path("name"), "another tool has this name")
        details = {"description": function.take("description", str), "parameters": function.take("parameters", dict)}
        function.finish({"strict": False})
        functions[name] = {"name": name} | {key: value for key, value in details.items() if value is not None}
    return list(functions.values())
