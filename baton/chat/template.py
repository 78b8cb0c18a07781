"""Chat by the Jinja template that a checkpoint ships."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2 import meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.chat.conversation import (
    THINK_CLOSE,
    THINK_OPEN,
    CallSyntax,
    Conversation,
    Message,
    Reasoning,
    ReplyForm,
    ToolCall,
)
from baton.chat.prompt_encoder import PromptEncoder
from baton.chat.tagged_calls import CALL_CLOSE, CALL_OPEN, JsonCalls, XmlCalls
from baton.chat.vocabulary import Vocabulary
from baton.errors import CheckpointError, RequestError

_THINKING_SWITCHES = ("enable_thinking", "thinking")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012 - the base class declares it so

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _sandbox() -> jinja2.Environment:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return sandbox


class TemplateFormat:
    markers = (THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_CLOSE)
    part_separator = "\n"

    def __init__(
        self, sources: dict[str, str], origin: Path, vocabulary: Vocabulary, named_tokens: dict[str, str]
    ) -> None:
        """`sources` has "default", and may have "tool_use". `named_tokens` holds `bos_token` and its like."""
        sandbox, source = _sandbox(), sources["default"]
        try:
            self._template = sandbox.from_string(source)
            self._tool_template = sandbox.from_string(sources["tool_use"]) if "tool_use" in sources else self._template
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(f"{origin}: line {error.lineno} of the chat template: {error.message}") from error
        self._fixed = {**named_tokens, "add_generation_prompt": True, "documents": None}
        self._options = meta.find_undeclared_variables(sandbox.parse(source)) - {"messages", "tools", *self._fixed}
        self.encoder = PromptEncoder(vocabulary, _controls(vocabulary, [*sources.values(), *named_tokens.values()]))
        self._may_think = THINK_OPEN in source or THINK_CLOSE in source
        self._syntax = self._find_call_syntax()

    def render(self, conversation: Conversation, limit: int | None = None) -> str:
        if conversation.tools and self._syntax is None:
            raise RequestError("tools", f"this model's chat template does not write calls as {CALL_OPEN} elements")
        return self._render(conversation.shielded(self.encoder, limit))

    def reply_form(self, conversation: Conversation, rendered: str) -> ReplyForm:
        end = rendered.rstrip()
        reasoning: Reasoning = "none"
        if self._may_think and not end.endswith(THINK_CLOSE):
            reasoning = "open" if end.endswith(THINK_OPEN) else "optional"
        return ReplyForm(reasoning, self._syntax if conversation.tools else None, conversation.functions, padded=True)

    def _render(self, conversation: Conversation) -> str:
        messages = [_as_template_data(message, index) for index, message in enumerate(conversation.messages)]
        tools = [{"type": "function", "function": function} for function in conversation.tools] or None
        variables = {"messages": messages, "tools": tools, **self._chosen_options(conversation)}
        try:
            return (self._tool_template if tools else self._template).render(variables | self._fixed)
        except Exception as error:  # a template is a program, and may fail in any way on input it did not expect
            reason = self.encoder.unshield(str(error))
            raise RequestError("messages", f"the model's chat template refused them: {reason}") from error

    def _find_call_syntax(self) -> CallSyntax | None:
        """The syntax that reads back a call which the template itself has written."""
        properties = {"word": {"type": "string", "description": "Any"}}
        parameters = {"type": "object", "properties": properties, "required": ["word"]}
        function = {"name": "probe", "description": "Shown to the model", "parameters": parameters}
        reply = Message("assistant", "", tool_calls=[ToolCall("probe", {"word": "text"}, "call_0")])
        try:
            rendered = self._render(Conversation([Message("user", "Call it."), reply], [function]))
        except RequestError:
            return None
        written = rendered.rpartition(CALL_OPEN)[2].partition(CALL_CLOSE)[0]
        for syntax in JsonCalls(), XmlCalls():
            if "Shown to the model" in rendered and syntax.read_call(written, {}) == ToolCall(
                "probe", {"word": "text"}
            ):
                return syntax
        return None

    def _chosen_options(self, conversation: Conversation) -> dict[str, Any]:
        options = dict(conversation.options)
        if (effort := conversation.reasoning_effort) is not None:
            if "reasoning_effort" in self._options:
                options["reasoning_effort"] = effort
            elif effort == "none":
                options["enable_thinking"] = False
            else:
                raise RequestError("reasoning_effort", "this model has no such setting")
        for name, value in options.items():
            # A model that cannot think honours a request not to.
            cannot_think = self._options.isdisjoint(_THINKING_SWITCHES)
            if name not in self._options and not (name in _THINKING_SWITCHES and value is False and cannot_think):
                raise RequestError(f"chat_template_kwargs.{name}", "this model's chat template has no such option")
        return options


def _controls(vocabulary: Vocabulary, format_texts: list[str]) -> list[str]:
    """The added tokens that no message may produce. Many tokenizers do not mark their role tokens as special."""
    controls = []
    for added in vocabulary.added.values():
        spelling = added.content
        is_ordinary = spelling.isspace() or (spelling.strip().isalnum() and not spelling.isupper())
        if added.special or added.is_bracketed or (not is_ordinary and any(spelling in text for text in format_texts)):
            controls.append(spelling)
    return controls


def _as_template_data(message: Message, index: int) -> dict[str, Any]:
    for field, used in ("role", message.role == "latest_reminder"), ("tools", message.tools), ("task", message.task):
        if used:
            raise RequestError(f"messages[{index}].{field}", "this model's chat format does not support it")
    data = msgspec.to_builtins(message)
    if message.role == "developer":
        data["role"] = "system"
    if message.tool_calls:
        data["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    return data
