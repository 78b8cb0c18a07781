"""What a chat format is given, and what it gives back."""

from typing import Any, Literal, Protocol

from msgspec import Struct

from baton.chat.lark import Lark
from baton.chat.prompt_encoder import PromptEncoder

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


class Conversation(Struct):
    messages: list[Message]
    tools: list[Function] = []
    reasoning_effort: str | int | None = None
    options: dict[str, Any] = {}  # chat_template_kwargs

    @property
    def functions(self) -> dict[str, Function]:
        """Every tool, wherever it is declared, by name."""
        declared = (function for message in self.messages for function in message.tools)
        return {function["name"]: function for function in (*self.tools, *declared)}


class CallSyntax(Protocol):
    """How a model writes tool calls."""

    opening: str  # of the first call, or of a block around all of them
    call_closing: str
    block_closing: str  # empty if there is no block, and each call has its own opening

    def read_call(self, text: str, functions: dict[str, Function]) -> ToolCall | None:
        """Read what lies between two of the markers above. None if it is malformed."""

    def call_grammar(self, lark: Lark, function: Function, strict: bool) -> str:
        """A call to `function`, from where `read_call` starts, with its closing."""


class ReplyForm(Struct, frozen=True):
    """What a reply may hold besides content."""

    reasoning: Reasoning = "none"
    syntax: CallSyntax | None = None  # None without tools
    functions: dict[str, Function] = {}
    padded: bool = False  # newlines around the reasoning tags belong to the format


class ChatFormat(Protocol):
    encoder: PromptEncoder
    part_separator: str  # joins the parts of one message

    def render(self, conversation: Conversation) -> str:
        """The prompt for the next reply, for `encoder` to encode. Raises RequestError."""

    def reply_form(self, conversation: Conversation, rendered: str) -> ReplyForm: ...
