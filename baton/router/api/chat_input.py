"""Reads the messages, tools and chat options of a request."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton.chat.constraints import Constraints
from baton.chat.conversation import Conversation, Function, Message, Speaker, ToolCall
from baton.chat.image_layout import image_mark
from baton.errors import RequestError
from baton.router.api.demands import read_response_format, read_tool_choice
from baton.router.api.fields import Fields
from baton.router.api.image_sources import ImageSource
from baton.router.api.json_input import read_object
from baton.router.api.limits import MAX_IMAGES, MAX_MESSAGES, MAX_TOOLS

_ToolName = Annotated[str, Meta(pattern=r"^[\w.:/-]+\Z", max_length=256)]


class ChatInput(Struct):
    conversation: Conversation
    images: list[ImageSource]  # numbered as their marks in the messages are
    demands: Constraints


def read_chat(request: Fields, part_separator: str) -> ChatInput:
    reader = _MessageReader(part_separator)
    messages = [reader.read_message(message) for message in request.sections("messages", MAX_MESSAGES)]
    if not messages:
        raise RequestError("messages", "must hold at least one message")
    effort = request.take("reasoning_effort", str | int)
    conversation = Conversation(messages, reader.read_tools(request), effort, _read_template_options(request))
    mode, only_tool = read_tool_choice(request, conversation.functions)
    if mode == "none":
        conversation.tools = []
        for message in messages:
            message.tools = []
    demands = Constraints(
        schema=read_response_format(request),
        must_call=mode == "required",
        allowed_tools=frozenset([only_tool] if only_tool else []),
        one_call=not request.take("parallel_tool_calls", bool, True) or bool(only_tool),
        strict_tools=frozenset(reader.strict_tools),
    )
    return ChatInput(conversation, reader.images, demands)


def _read_template_options(request: Fields) -> dict[str, Any]:
    given = request.take("chat_template_kwargs", dict, {})
    options = {name: value for name, value in given.items() if value is not None}
    if "thinking" in request:
        thinking = request.section("thinking")
        enabled = thinking.require("type", Literal["enabled", "disabled"]) == "enabled"
        thinking.finish()
        if options.setdefault("enable_thinking", enabled) != enabled:
            raise RequestError("thinking", "contradicts chat_template_kwargs.enable_thinking")
    return options


class _MessageReader:
    """Gathers what a chat format has no use for: where images come from, and which tools are strict."""

    def __init__(self, part_separator: str) -> None:
        self._part_separator = part_separator
        self.images: list[ImageSource] = []
        self.strict_tools: set[str] = set()

    def read_message(self, fields: Fields) -> Message:
        role = fields.require("role", Speaker)
        content = (
            fields.take("content", str | list, "") if role == "assistant" else fields.require("content", str | list)
        )
        if isinstance(content, list):
            parts = (Fields(part, f"{fields.path('content')}[{index}]") for index, part in enumerate(content))
            content = self._part_separator.join(self._read_part(part, role) for part in parts)
        message = Message(role, content, name=fields.take("name", str, ""))
        match message.role:
            case "system" | "developer":
                message.tools = self.read_tools(fields)
            case "user":
                message.task = fields.take("task", str, "")
            case "assistant":
                message.reasoning_content = fields.take("reasoning_content", str, fields.take("reasoning", str, ""))
                message.tool_calls = [_read_call(call) for call in fields.sections("tool_calls", MAX_TOOLS)]
                fields.take("parsed", Any)  # the OpenAI SDK's own copy of the content
            case "tool":
                message.tool_call_id = fields.take("tool_call_id", str, "")
        fields.finish({"annotations": [], "tool_calls": [], "type": "text"})
        return message

    def read_tools(self, owner: Fields) -> list[Function]:
        functions: dict[str, Function] = {}
        for tool in owner.sections("tools", MAX_TOOLS):
            function = tool.section("function")
            tool.finish({"type": "function"})
            name = function.require("name", _ToolName)
            if name in functions:
                raise RequestError(function.path("name"), "another tool has this name")
            details = {"description": function.take("description", str), "parameters": _read_parameters(function)}
            if function.take("strict", bool):
                self.strict_tools.add(name)
            function.finish()
            functions[name] = {"name": name} | {key: value for key, value in details.items() if value is not None}
        return list(functions.values())

    def _read_part(self, part: Fields, role: Speaker) -> str:
        kind = part.require("type", str)
        if kind not in ("text", "image_url"):
            raise RequestError(part.path("type"), 'must be "text" or "image_url"')
        text = part.require("text", str) if kind == "text" else self._read_image(part, role)
        part.finish()
        return text

    def _read_image(self, part: Fields, role: Speaker) -> str:
        field = part.path("image_url")
        if role not in ("user", "tool"):
            raise RequestError(field, "only user and tool messages may hold images")
        if len(self.images) == MAX_IMAGES:
            raise RequestError(field, f"the limit is {MAX_IMAGES} images")
        given = part.require("image_url", str | dict)
        image = Fields({"url": given} if isinstance(given, str) else given, field)
        self.images.append(ImageSource(image.require("url", str).strip(), field))
        if image.take("detail", str, "auto") not in ("auto", "high", "original"):
            raise RequestError(image.path("detail"), 'must be "auto", "high" or "original": the model has one level')
        image.finish()
        return image_mark(len(self.images) - 1)


def _read_call(fields: Fields) -> ToolCall:
    call_id = fields.take("id", str, "")
    fields.take("index", int)  # left by clients that join streamed chunks
    function = fields.section("function")
    name = function.require("name", str)
    arguments = function.take("arguments", str | dict) or {}
    if isinstance(arguments, str):
        arguments = read_object(arguments.encode(), function.path("arguments"))
    function.take("parsed_arguments", Any)  # the OpenAI SDK's own copy of them
    function.finish()
    fields.finish({"type": "function"})
    return ToolCall(name, arguments, call_id)


def _read_parameters(function: Fields) -> dict[str, Any] | None:
    parameters = function.take("parameters", dict)
    if parameters is None:
        return None
    schema = Fields(parameters, function.path("parameters"))
    schema.take("type", Literal["object"])
    schema.take("properties", dict[str, dict | bool])
    schema.take("required", list[str])
    return {keyword: value for keyword, value in parameters.items() if value is not None}
