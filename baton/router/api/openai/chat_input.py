"""Translates the messages and tools of a chat completion into a chat request."""

from collections.abc import Callable
from typing import Any, Literal

from baton.chat.conversation import Function, Message, Speaker, ToolCall
from baton.errors import RequestError
from baton.router.api.chat_request import ChatBuilder, ChatRequest, past_call
from baton.router.api.fields import Fields, each_object
from baton.router.api.limits import MAX_MESSAGES, MAX_TOOLS
from baton.router.api.structured_outputs import ANY_OBJECT, OutputFormat, read_output_format
from baton.router.api.thinking import read_thinking
from baton.router.api.tools import ToolChoice, add_function, known_tool, read_function

_PartType = Literal["text", "input_text", "output_text", "refusal", "image_url"]
_REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking")  # in histories that began with another provider
# Read for some roles, or for none. Ignoring one would leave words out of the prompt.
_MESSAGE_FIELDS = dict.fromkeys(("audio", "function_call", "partial", "prefix", "task", "tool_calls", "tools"))


def read_chat(request: Fields, chat: ChatBuilder) -> ChatRequest:
    chat.messages = [_read_message(message, chat) for message in request.sections("messages", MAX_MESSAGES)]
    chat.tools = _read_tools(request, chat)
    names = chat.tool_names()
    tool_choice = read_tool_choice(request, lambda tool: _read_chosen_tool(tool, names))
    return chat.build(request, "messages", tool_choice, read_thinking(request), read_response_format(request))


def read_response_format(request: Fields, owner: Fields | None = None, name: str = "response_format") -> OutputFormat:
    """`owner` holds the format under `name`, if the request itself does not. A schema is enforced without `strict`."""
    owner, schema = owner or request, None
    if name in owner:
        given = owner.section(name)
        kind = given.require("type", Literal["text", "json_object", "json_schema"])
        if kind == "json_object":
            schema = ANY_OBJECT
        elif kind == "json_schema":
            described = given if "schema" in given or owner is not request else given.section("json_schema")
            for label, label_kind in ("name", str), ("description", str), ("strict", bool):
                described.take(label, label_kind)
            schema = described.require("schema", dict)
            described.finish()
        given.finish({"schema": None, "json_schema": None})
    return read_output_format(request, schema, owner.path(name))


def read_tool_choice(request: Fields, read_chosen_tool: Callable[[Fields], str]) -> ToolChoice:
    """Chat completions and Responses differ in how they name a tool, which `read_chosen_tool` reads."""
    one_call = not request.take("parallel_tool_calls", bool, True)
    given = request.take("tool_choice", Literal["none", "auto", "required"] | dict, "auto")
    if not isinstance(given, dict):
        return ToolChoice(given, one_call=one_call)
    choice = Fields(given, "tool_choice")
    if given.get("type") != "allowed_tools":
        return ToolChoice("required", frozenset([read_chosen_tool(choice)]), one_call=True)
    allowed = choice.section("allowed_tools") if "allowed_tools" in choice else choice
    mode = allowed.take("mode", Literal["auto", "required"], "auto")
    names = frozenset(map(read_chosen_tool, allowed.sections("tools", MAX_TOOLS)))
    if not names and mode == "required":
        raise RequestError(allowed.path("tools"), "a call is required, but no tool is allowed")
    return ToolChoice(mode if names else "none", names, one_call)


def read_image_detail(image: Fields) -> None:
    if image.take("detail", str, "auto") not in ("auto", "high", "original"):
        raise RequestError(image.path("detail"), 'must be "auto", "high" or "original": the model has one level')


def _read_chosen_tool(tool: Fields, names: set[str]) -> str:
    tool.take("type", Literal["function"])
    function = tool.section("function")
    return known_tool(function.require("name", str), names, function.path("name"))


def _read_message(fields: Fields, chat: ChatBuilder) -> Message:
    role = fields.require("role", Speaker)
    if role in ("assistant", "tool"):
        content = fields.take("content", str | list, "") or fields.take("refusal", str, "")
    else:
        content = fields.require("content", str | list)
    thoughts: list[str] = []
    if isinstance(content, list):
        texts = []
        for part in each_object(content, fields.path("content")):
            if role == "assistant" and part.peek("type") in _REASONING_PARTS:
                thoughts.append(part.take(part.require("type", str), str) or part.take("text", str, ""))
            else:
                texts.append(_read_part(part, role, chat))
        content = chat.join(texts)
    message = Message(role, content, name=fields.take("name", str, ""))
    match message.role:
        case "system" | "developer":
            message.tools = list(_read_tools(fields, chat).values())
        case "user":
            message.task = fields.take("task", str, "")
        case "assistant":
            reasoning = fields.take("reasoning_content", str, fields.take("reasoning", str))
            message.reasoning_content = reasoning or chat.join(filter(None, thoughts))
            message.tool_calls = [_read_call(call) for call in fields.sections("tool_calls", MAX_TOOLS)]
        case "tool":
            message.tool_call_id = fields.take("tool_call_id", str, "")
    fields.finish(_MESSAGE_FIELDS)
    return message


def _read_part(part: Fields, role: Speaker, chat: ChatBuilder) -> str:
    kind = part.require("type", _PartType)
    if kind == "image_url":
        given, field = part.require("image_url", str | dict), part.path("image_url")
        image = Fields({"url": given} if isinstance(given, str) else given, field)
        text = chat.image(image.require("url", str), field, role)
        read_image_detail(image)
        image.finish()
    else:
        text = part.require("refusal" if kind == "refusal" else "text", str)
    part.finish()
    return text


def _read_call(fields: Fields) -> ToolCall:
    fields.take("type", Literal["function"])
    function = fields.section("function")
    call = past_call(function.require("name", str), function.take("arguments", Any, {}), fields.take("id", str, ""))
    function.finish()
    fields.finish()
    return call


def _read_tools(owner: Fields, chat: ChatBuilder) -> dict[str, Function]:
    functions: dict[str, Function] = {}
    for tool in owner.sections("tools", MAX_TOOLS):
        tool.take("type", Literal["function"])
        fields = tool.section("function")
        function = read_function(fields)
        add_function(functions, function, fields.path("name"))
        if fields.take("strict", bool, tool.take("strict", bool)):
            chat.strict_tools.add(function["name"])
        fields.finish({"input_schema": None})
        tool.finish()
    return functions
