"""What a chat format is given, and what it gives back."""

from typing import Any, Literal, Protocol

from msgspec import Struct

from baton.chat.prompt_encoder import PromptEncoder

Speaker = Literal["system", "user", "assistant", "tool", "latest_reminder"]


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
    tools: list[dict[str, Any]] = []  # declared by a system message
    task: str = ""


class Conversation(Struct):
    messages: list[Message]
    tools: list[dict[str, Any]] = []  # OpenAI's function definitions: name, description, parameters
    reasoning_effort: str | int | None = None
    options: dict[str, Any] = {}  # chat_template_kwargs


class Parsed(Struct):
    """A stretch of a reply, taken apart."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []


class ReplyParser(Protocol):
    def feed(self, text: str, *, last: bool) -> Parsed:
        """Joined together, the results do not depend on where the reply was cut."""


class ChatFormat(Protocol):
    encoder: PromptEncoder
    part_separator: str  # joins the text parts of one message

    def render(self, conversation: Conversation) -> str:
        """The prompt for the next reply, for `encoder` to encode. Raises RequestError."""

    def reply_parser(self, conversation: Conversation) -> ReplyParser | None:
        """None if the whole reply is content."""
