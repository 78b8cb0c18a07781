"""Translates the system prompt, messages and tools of a Messages request into a chat request."""

from collections.abc import Iterator
from typing import Any, Literal

from baton.chat.conversation import Function, Message
from baton.errors import RequestError
from baton.router.api.chat_request import ChatBuilder, ChatRequest, past_call, unreadable_result
from baton.router.api.fields import Fields, each_object
from baton.router.api.limits import MAX_MESSAGES, MAX_TOOLS
from baton.router.api.structured_outputs import read_output_format
from baton.router.api.thinking import Effort, read_thinking
from baton.router.api.tools import ToolChoice, add_function, definition_text, known_tool, read_function

# Claude Code's first system block starts so. Its text varies, which would spoil the prefix cache from the first token.
_BILLING_HEADER = "x-anthropic-billing-header:"
# Blocks of an assistant's turn that only the provider which wrote them can read.
_OPAQUE_BLOCKS = ("redacted_thinking", "server_tool_use", "mcp_tool_use")


def read_messages_chat(request: Fields, chat: ChatBuilder) -> ChatRequest:
    reader = _Reader(chat)
    reader.read_tools(request)
    tool_choice = reader.read_tool_choice(request)
    reader.read_system(request)
    for message in request.sections("messages", MAX_MESSAGES):
        reader.read_message(message)
    chat.merge_assistant_turns()
    if not any(message.role != "system" for message in chat.messages):
        raise RequestError("messages", "must hold at least one message")

    output_config = request.section("output_config")
    thinking = read_thinking(request, output_config.take("effort", Effort))
    owner, name = (output_config, "format") if "format" in output_config else (request, "output_format")
    output_format = read_output_format(request, _read_schema(owner, name), owner.path(name))
    output_config.finish()

    last = chat.messages[-1]
    is_prefill = last.role == "assistant" and not last.tool_calls
    if is_prefill and not last.content and len(chat.messages) > 1:  # there is nothing to continue
        chat.messages.pop()
        is_prefill = False
    return chat.build(request, "messages", tool_choice, thinking, output_format, continue_by_default=is_prefill)


def _read_schema(owner: Fields, name: str) -> dict[str, Any] | None:
    if name not in owner:
        return None
    given = owner.section(name)
    given.require("type", Literal["json_schema"])
    schema = given.require("schema", dict)
    given.finish()
    return schema


def _blocks(owner: Fields, name: str) -> Iterator[Fields]:
    """Text that is given as a string reads as one text block."""
    content = owner.require(name, str | list)
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return each_object(blocks, owner.path(name))


class _Reader:
    def __init__(self, chat: ChatBuilder) -> None:
        self._chat = chat
        self._declared: dict[str, Function] = {}  # every tool of the request, deferred or not

    def read_tools(self, request: Fields) -> None:
        """A deferred tool stays out of the prompt until a message refers to it, and is then defined in that place."""
        deferred, searches_on_server = set(), False
        for tool in request.sections("tools", MAX_TOOLS):
            kind = tool.take("type", str, "custom")
            if kind.startswith("tool_search_tool_"):
                searches_on_server = True
                continue
            if kind != "custom":
                raise RequestError(tool.path("type"), "server tools and Anthropic's built-in tools are not supported")
            is_deferred = tool.take("defer_loading", bool)
            function = self._read_tool(tool)
            add_function(self._declared, function, tool.path("name"))
            if is_deferred:
                deferred.add(function["name"])
        if searches_on_server or len(deferred) == len(self._declared):  # then no tool could load the deferred ones
            deferred.clear()
        self._chat.tools = {name: function for name, function in self._declared.items() if name not in deferred}

    def read_tool_choice(self, request: Fields) -> ToolChoice:
        if "tool_choice" not in request:
            return ToolChoice()
        choice = request.section("tool_choice")
        kind = choice.require("type", Literal["auto", "any", "tool", "none"])
        one_call = choice.take("disable_parallel_tool_use", bool, False)
        if kind != "tool":
            choice.finish()
            return ToolChoice("required" if kind == "any" else kind, one_call=one_call)
        name = known_tool(choice.require("name", str), self._declared, choice.path("name"))
        choice.finish()
        self._chat.tools[name] = self._declared[name]
        return ToolChoice("required", frozenset([name]), one_call=True)

    def read_system(self, request: Fields) -> None:
        if "system" not in request:
            return
        texts = []
        for block in _blocks(request, "system"):
            text = self._read_part(block, block.require("type", Literal["text"]), "system")
            texts.append(text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING_HEADER) else text)
        if system := self._chat.join(filter(None, texts)):
            self._chat.messages.append(Message("system", system))

    def read_message(self, message: Fields) -> None:
        role = message.require("role", Literal["user", "assistant", "system"])
        if role == "assistant":
            self._read_assistant_turn(message)
        else:
            # Results become messages at once, so they follow their calls even if the client put text first.
            parts, has_results = [], False
            for block in _blocks(message, "content"):
                kind = block.require("type", str)
                if kind == "tool_result" and role == "user":
                    self._chat.messages.append(self._read_result(block))
                    has_results = True
                else:
                    parts.append(self._read_part(block, kind, role))
            if parts or not has_results:
                self._chat.messages.append(Message(role, self._chat.join(parts)))
        message.finish({"tool_calls": None})

    def _read_tool(self, tool: Fields) -> Function:
        if "input_schema" not in tool:
            raise RequestError(tool.path("input_schema"), "is required")
        function = read_function(tool, "input_schema")
        if examples := tool.take("input_examples", list):
            function["parameters"]["examples"] = examples
        if tool.take("strict", bool):
            self._chat.strict_tools.add(function["name"])
        tool.finish()
        return function

    def _read_assistant_turn(self, message: Fields) -> None:
        chat, texts, thoughts, calls = self._chat, [], [], []
        for block in _blocks(message, "content"):
            kind = block.require("type", str)
            if kind == "thinking":
                thoughts.append(block.require("thinking", str))
                block.finish()
            elif kind == "tool_use":
                name, arguments = block.require("name", str), block.take("input", Any, {})
                calls.append(past_call(name, arguments, block.require("id", str)))
                block.finish()
            elif kind not in _OPAQUE_BLOCKS and not kind.endswith("_tool_result"):
                texts.append(self._read_part(block, kind, "assistant"))
        chat.messages.append(
            Message("assistant", chat.join(texts), reasoning_content=chat.join(thoughts), tool_calls=calls)
        )

    def _read_result(self, block: Fields) -> Message:
        content = self._read_parts(block, "tool") if "content" in block else ""
        if block.take("is_error", bool):
            content = f"Error: {content}"
        result = Message("tool", content, tool_call_id=block.require("tool_use_id", str))
        block.finish()
        return result

    def _read_parts(self, owner: Fields, role: str) -> str:
        parts = (self._read_part(part, part.require("type", str), role) for part in _blocks(owner, "content"))
        return self._chat.join(parts)

    def _read_part(self, block: Fields, kind: str, role: str) -> str:
        """The text for a block that is neither a call, a result nor reasoning."""
        match kind:
            case "text":
                text = block.require("text", str)
            case "image":
                text = self._read_image(block, role)
            case "document":
                labels = [block.take("title", str), block.take("context", str)]
                source = block.section("source")
                if role == "tool" and source.peek("type") in ("base64", "url", "file"):
                    return unreadable_result("a PDF or another file")
                is_text = source.require("type", Literal["text", "content"]) == "text"
                body = source.require("data", str) if is_text else self._read_parts(source, role)
                text = self._chat.join(filter(None, [*labels, body]))
            case "search_result":
                labels = [block.take("title", str), block.take("source", str)]
                text = self._chat.join(filter(None, [*labels, self._read_parts(block, role)]))
            case "tool_reference":
                text = self._load_tool(block.require("tool_name", str))
            case "tool_addition":
                text = self._add_tool(block.section("tool"))
            case "tool_removal":
                text = f"The tool {block.section('tool').require('name', str)} is no longer available."
            case _:
                raise RequestError(block.path("type"), f"blocks of type {kind[:64]!r} are not supported here")
        block.finish()
        return text

    def _read_image(self, block: Fields, role: str) -> str:
        source = block.section("source")
        if source.require("type", Literal["base64", "url"]) == "url":
            url = source.require("url", str)
        else:
            url = f"data:;base64,{source.require('data', str)}"
        return self._chat.image(url, block.path("source"), role)

    def _add_tool(self, tool: Fields) -> str:
        if tool.require("type", Literal["tool_reference", "tool_definition"]) == "tool_reference":
            return self._load_tool(tool.require("name", str))
        definition = tool.section("definition")
        definition.take("type", Literal["custom"])
        function = self._read_tool(definition)
        self._declared[function["name"]] = function
        return self._load_tool(function["name"])

    def _load_tool(self, name: str) -> str:
        if name not in self._declared:
            return f"The tool {name} is not available."
        if self._chat.loaded_tools.get(name) is self._declared[name]:
            return f"The tool {name} is defined above."
        self._chat.loaded_tools[name] = self._declared[name]
        return definition_text(self._declared[name])
