"""What a chat format is given, and what it gives back."""

from collections.abc import Iterator
from typing import Any, Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from baton.chat.calls.formats import CallFormat
from baton.chat.harmony.tokens import STAND_INS
from baton.chat.prompt_encoder import PromptEncoder
from baton.errors import RequestError

Speaker = Literal["system", "developer", "user", "assistant", "tool", "latest_reminder"]
Reasoning = Literal["none", "open", "optional"]  # open: the prompt has opened it; optional: the reply may
Function = dict[str, Any]  # OpenAI's definition: name, description, parameters

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


class ToolCall(Struct):
    name: str
    arguments: dict[str, Any]
    id: str = ""


class Message(Struct, omit_defaults=True):
    role: Speaker
    content: str
    name: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""
    tools: list[Function] = []  # declared by a system or developer message
    task: str = ""

    def with_reasoning_apart(self) -> "Message":
        """Some clients send a reply back with its reasoning in tags, which would otherwise be shielded as text."""
        if self.role != "assistant" or self.reasoning_content or not self.content.startswith(THINK_OPEN):
            return self
        reasoning, closing, content = self.content.removeprefix(THINK_OPEN).partition(THINK_CLOSE)
        reasoning = reasoning.strip("\n") if closing else reasoning.lstrip("\n")
        return replace(self, content=content.lstrip("\n"), reasoning_content=reasoning)


class Conversation(Struct):
    messages: list[Message]
    tools: list[Function] = []
    reasoning_effort: str | int | None = None
    options: dict[str, Any] = {}  # chat_template_kwargs
    thinking: bool | None = None  # a model that has no such switch ignores it, and `reasoning_effort` too
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @property
    def functions(self) -> dict[str, Function]:
        """Every tool, wherever it is declared, by name."""
        declared = (function for message in self.messages for function in message.tools)
        return {function["name"]: function for function in (*self.tools, *declared)}

    def normalized(self, may_think: bool) -> "Conversation":
        """A copy with reasoning moved out of content, and with no empty message to continue. Raises RequestError."""
        messages = [message.with_reasoning_apart() for message in self.messages] if may_think else self.messages
        if not self.continue_final_message:
            return replace(self, messages=messages)
        final = messages[-1]
        if final.role != "assistant" or final.tool_calls or len(messages) == 1:
            raise RequestError("continue_final_message", "the final message must be an assistant's reply without calls")
        if final.content or final.reasoning_content:
            return replace(self, messages=messages)
        return replace(self, messages=messages[:-1], continue_final_message=False, add_generation_prompt=True)

    def continued_reasoning(self, rendered: str, may_think: bool) -> Reasoning | None:
        """The state of reasoning at the end of a message that the reply continues. None if it continues none."""
        final = self.messages[-1].with_reasoning_apart() if may_think else self.messages[-1]
        if not self.continue_final_message or not (final.content or final.reasoning_content):
            return None
        is_open = may_think and not final.content and rendered.rfind(THINK_OPEN) > rendered.rfind(THINK_CLOSE)
        return "open" if is_open else "none"

    def shielded(self, encoder: PromptEncoder, limit: int | None) -> "Conversation":
        """A copy in which no text from the client can become a control token. Raises TooManyTokensError."""
        encoder.check_size(self._shown_texts(), limit)
        shield = encoder.shield
        messages = [
            Message(
                message.role,
                shield(message.content),
                shield(message.name),
                shield(message.reasoning_content),
                [ToolCall(shield(call.name), shield(call.arguments), shield(call.id)) for call in message.tool_calls],
                shield(message.tool_call_id),
                shield(message.tools),
                message.task,
            )
            for message in self.messages
        ]
        options = {name: shield(value) for name, value in self.options.items()}
        effort = shield(self.reasoning_effort)
        return replace(self, messages=messages, tools=shield(self.tools), options=options, reasoning_effort=effort)

    def _shown_texts(self) -> Iterator[str]:
        """Text that every format puts in the prompt, which earlier reasoning is not."""
        for message in self.messages:
            yield message.content
            for call in message.tool_calls:
                yield from (value for value in call.arguments.values() if isinstance(value, str))
        yield from (function.get("description", "") for function in self.tools)


class ReplyForm(Struct, frozen=True):
    """What a reply may hold besides content."""

    reasoning: Reasoning = "none"
    call_format: CallFormat | None = None  # None without tools
    functions: dict[str, Function] = {}
    padded: bool = False  # newlines around the reasoning tags belong to the format
    has_channels: bool = False  # the reply is a series of Harmony's messages

    @property
    def has_markup(self) -> bool:
        return self.reasoning != "none" or self.call_format is not None or self.has_channels

    @property
    def markers(self) -> tuple[str, ...]:
        """Tags that the parser must see, even if the tokenizer marks them as special."""
        if self.has_channels:
            return tuple(STAND_INS)
        return self.call_format.markers if self.call_format else ()


class ChatFormat(Protocol):
    encoder: PromptEncoder
    part_separator: str  # joins the parts of one message

    def render(self, conversation: Conversation, limit: int | None = None) -> str:
        """The prompt, for `encoder` to encode. Raises RequestError, or TooManyTokensError if it is far over `limit`."""

    def reply_form(self, conversation: Conversation, rendered: str) -> ReplyForm: ...
