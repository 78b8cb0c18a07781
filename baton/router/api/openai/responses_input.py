"""Translates the instructions, input items and tools of a Responses request into a chat request."""

from typing import Any, Literal

from baton.chat.conversation import Message, ToolCall
from baton.errors import RequestError
from baton.router.api.chat_request import ChatBuilder, ChatRequest, past_call, unreadable_result
from baton.router.api.fields import Fields, each_object
from baton.router.api.limits import MAX_MESSAGES
from baton.router.api.openai.chat_input import read_image_detail, read_response_format, read_tool_choice
from baton.router.api.openai.responses_tools import CUSTOM_INPUT, TOOL_SEARCH, Toolbox, function_name
from baton.router.api.thinking import read_thinking
from baton.router.api.tools import definition_text

_Role = Literal["user", "assistant", "system", "developer"]
_PartType = Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal", "input_image"]
# Another provider ran these for its model, and what they found is in the message that follows them.
_HOSTED_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call")


def read_responses_chat(request: Fields, chat: ChatBuilder, toolbox: Toolbox) -> ChatRequest:
    chat.tools = toolbox.read_tools(request, chat)
    if instructions := request.take("instructions", str):
        chat.messages.append(Message("system", instructions))
    given = request.require("input", str | list)
    if isinstance(given, str):
        chat.messages.append(Message("user", given))
    else:
        for item in each_object(given, "input", MAX_MESSAGES):
            _read_item(item, chat, toolbox)
        chat.merge_assistant_turns()
    text = request.section("text")
    output_format = read_response_format(request, text, "format")
    text.finish()
    tool_choice = read_tool_choice(request, toolbox.read_chosen_tool)
    return chat.build(request, "input", tool_choice, read_thinking(request), output_format)


def _read_item(item: Fields, chat: ChatBuilder, toolbox: Toolbox) -> None:
    kind = item.take("type", str, "item_reference" if "id" in item and "role" not in item else "message")
    match kind:
        case "message":
            role = item.require("role", _Role)
            chat.messages.append(Message(role, _read_content(item, "content", role, chat)))
        case "reasoning":
            texts = [_read_content(item, name, "assistant", chat) for name in ("content", "summary") if name in item]
            if reasoning := next(filter(None, texts), ""):
                chat.messages.append(Message("assistant", "", reasoning_content=reasoning))
        case "function_call" | "custom_tool_call" | "tool_search_call":
            chat.messages.append(Message("assistant", "", tool_calls=[_read_call(item, kind)]))
        case "function_call_output" | "custom_tool_call_output":
            content = _read_content(item, "output", "tool", chat)
            chat.messages.append(Message("tool", content, tool_call_id=item.require("call_id", str)))
        case "tool_search_output":
            found = toolbox.read_tools(item, chat)
            chat.loaded_tools |= found
            content = chat.join(map(definition_text, found.values()))
            chat.messages.append(Message("tool", content, tool_call_id=item.take("call_id", str, "")))
        case "additional_tools":
            item.take("role", _Role)
            chat.tools |= toolbox.read_tools(item, chat)
        case "item_reference":
            raise RequestError(
                item.path("type"), "item_reference is not supported: nothing is stored, so send the item"
            )
        case _ if kind in _HOSTED_CALLS:
            return
        case _:
            raise RequestError(item.path("type"), f"items of type {kind[:64]!r} are not supported")
    item.finish({"tool_calls": None})


def _read_call(item: Fields, kind: str) -> ToolCall:
    if kind == "tool_search_call":
        return past_call(TOOL_SEARCH, item.take("arguments", Any, {}), item.take("call_id", str, ""))
    name = function_name(item.require("name", str), item.take("namespace", str, ""))
    if kind == "custom_tool_call":
        return ToolCall(name, {CUSTOM_INPUT: item.take("input", str, "")}, item.require("call_id", str))
    return past_call(name, item.take("arguments", Any, {}), item.require("call_id", str))


def _read_content(item: Fields, name: str, role: str, chat: ChatBuilder) -> str:
    content = item.require(name, str | list)
    if isinstance(content, str):
        return content
    return chat.join(_read_part(part, role, chat) for part in each_object(content, item.path(name)))


def _read_part(part: Fields, role: str, chat: ChatBuilder) -> str:
    if role == "tool" and part.peek("type") == "input_file":
        return unreadable_result("a PDF or another file")
    kind = part.require("type", _PartType)
    if kind != "input_image":
        text = part.require("refusal" if kind == "refusal" else "text", str)
    elif "file_id" in part:
        raise RequestError(part.path("file_id"), "is not supported: no files are stored, so send image_url")
    else:
        text = chat.image(part.require("image_url", str), part.path("image_url"), role)
        read_image_detail(part)
    part.finish()
    return text
