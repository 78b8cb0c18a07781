"""The one form of a chat request, which each API's reader builds and the service answers."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from baton.chat.arguments import read_arguments
from baton.chat.constraints import Constraints
from baton.chat.conversation import Conversation, Function, Message, ToolCall
from baton.chat.image_layout import image_mark
from baton.errors import RequestError
from baton.router.api.fields import Fields
from baton.router.api.image_sources import ImageSource
from baton.router.api.limits import MAX_IMAGES, MAX_MESSAGES
from baton.router.api.structured_outputs import OutputFormat
from baton.router.api.thinking import Thinking
from baton.router.api.tools import ToolChoice


class ChatRequest(Struct, kw_only=True):
    conversation: Conversation
    field: str  # the request field that holds the messages
    images: list[ImageSource]  # numbered as their marks in the messages are
    loaded_tools: list[Function]  # callable, but defined in a message's text, which leaves the cached prefix as it was
    constraints: Constraints
    format_field: str  # the request field that gives the content a form, if one does


class ChatBuilder:
    def __init__(self, part_separator: str, takes_images: bool = False) -> None:
        self._takes_images = takes_images
        self._part_separator = part_separator
        self._images: list[ImageSource] = []
        self.messages: list[Message] = []
        self.tools: dict[str, Function] = {}
        self.loaded_tools: dict[str, Function] = {}
        self.strict_tools: set[str] = set()

    def join(self, parts: Iterable[str]) -> str:
        return self._part_separator.join(parts)

    def image(self, url: str, field: str, role: str) -> str:
        """The text that stands for the image in its message."""
        if role not in ("user", "tool"):
            raise RequestError(field, "only user and tool messages may hold images")
        if not self._takes_images:
            if role == "tool":
                return unreadable_result("an image")
            raise RequestError(field, "this model takes only text")
        if len(self._images) == MAX_IMAGES:
            raise RequestError(field, f"the limit is {MAX_IMAGES} images")
        self._images.append(ImageSource(url.strip(), field))
        return image_mark(len(self._images) - 1)

    def merge_assistant_turns(self) -> None:
        """For APIs that give one turn of the assistant as several items or messages."""
        merged: list[Message] = []
        for role, group in groupby(self.messages, lambda message: message.role):
            run = list(group)
            if role == "assistant":
                turn = Message(role, self.join(message.content for message in run if message.content))
                turn.reasoning_content = self.join(each.reasoning_content for each in run if each.reasoning_content)
                turn.tool_calls = [call for message in run for call in message.tool_calls]
                run = [turn]
            merged += run
        self.messages = merged

    def tool_names(self) -> set[str]:
        declared = (function["name"] for message in self.messages for function in message.tools)
        return {*self.tools, *self.loaded_tools, *declared}

    def build(
        self,
        request: Fields,
        field: str,
        tool_choice: ToolChoice,
        thinking: Thinking,
        output_format: OutputFormat,
        continue_by_default: bool = False,
    ) -> ChatRequest:
        """Also reads vLLM's options for templates, which every API takes."""
        self._check_size(field)
        if tool_choice.mode == "required" and not self.tool_names():
            raise RequestError("tool_choice", "a call is required, but there are no tools")
        if tool_choice.mode == "none":
            self.tools, self.loaded_tools = {}, {}
            for message in self.messages:
                message.tools = []
        template_options = request.take("chat_template_kwargs", dict, {})
        conversation = Conversation(
            self.messages,
            list(self.tools.values()),
            thinking.effort,
            {name: value for name, value in template_options.items() if value is not None},
            thinking=thinking.enabled,
            continue_final_message=request.take("continue_final_message", bool, continue_by_default),
            add_generation_prompt=request.take("add_generation_prompt", bool, True),
        )
        constraints = replace(
            output_format.constraints,
            must_call=tool_choice.mode == "required",
            allowed_tools=tool_choice.allowed,
            one_call=tool_choice.one_call,
            strict_tools=frozenset(self.strict_tools & self.tool_names()),
            thinking_budget=thinking.budget,
        )
        return ChatRequest(
            conversation=conversation,
            field=field,
            images=self._images,
            loaded_tools=[function for name, function in self.loaded_tools.items() if name not in self.tools],
            constraints=constraints,
            format_field=output_format.field,
        )

    def _check_size(self, field: str) -> None:
        if not self.messages:
            raise RequestError(field, "must hold at least one message")
        if len(self.messages) > MAX_MESSAGES:
            raise RequestError(field, f"makes {len(self.messages)} messages, and the limit is {MAX_MESSAGES}")


def unreadable_result(what: str) -> str:
    """Shown in place of a file that the model itself asked for. A refusal would end the agent's session for good."""
    return f"[The tool returned {what}, which this model cannot read.]"


def past_call(name: str, arguments: Any, call_id: str) -> ToolCall:
    """A call in a history. A model wrote it, so no name or arguments are refused."""
    if not isinstance(arguments, dict):
        arguments = read_arguments(arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode())
    return ToolCall(name, arguments, call_id)
