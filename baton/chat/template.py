"""Chat by the Jinja template that a checkpoint ships."""

import secrets
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from jinja2 import meta
from msgspec.structs import replace

from baton.chat.calls.formats import JSON_CALLS
from baton.chat.conversation import THINK_CLOSE, THINK_OPEN, Conversation, Function, Message, Reasoning, ReplyForm
from baton.chat.format_options import THINKING_SWITCHES, log_unused_options, read_thinking
from baton.chat.jinja import template_sandbox
from baton.chat.prompt_encoder import PromptEncoder
from baton.chat.template_abilities import find_abilities
from baton.chat.vocabulary import Vocabulary
from baton.errors import CheckpointError, RequestError

_END_OF_PREFILL = secrets.token_hex(16)  # marks where a message that is to be continued ends


class TemplateFormat:
    markers = (THINK_OPEN, THINK_CLOSE, *JSON_CALLS.opening, *JSON_CALLS.closing)
    part_separator = "\n"

    def __init__(
        self, sources: dict[str, str], origin: Path, vocabulary: Vocabulary, named_tokens: dict[str, str]
    ) -> None:
        """`sources` has "default", and may have "tool_use". `named_tokens` holds `bos_token` and its like."""
        sandbox, source = template_sandbox(), sources["default"]
        tool_source = sources.get("tool_use", source)
        try:
            self._template = sandbox.from_string(source)
            self._tool_template = self._template if tool_source == source else sandbox.from_string(tool_source)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(f"{origin}: line {error.lineno} of the chat template: {error.message}") from error
        self._fixed: dict[str, Any] = {**named_tokens, "add_generation_prompt": True}
        self._fixed |= dict.fromkeys(("documents", "messages", "tools"))
        self._variables = {
            name for each in {source, tool_source} for name in meta.find_undeclared_variables(sandbox.parse(each))
        }
        self.encoder = PromptEncoder(vocabulary, _controls(vocabulary, [*sources.values(), *named_tokens.values()]))
        self._may_think = THINK_OPEN in source or THINK_CLOSE in source
        self._abilities = find_abilities(lambda messages, tools: self._render(messages, tools, {}))

    def render(self, conversation: Conversation, limit: int | None = None) -> str:
        if conversation.tools and self._abilities.call_format is None:
            raise RequestError("tools", "this model's chat template writes tool calls in no format that Baton reads")
        for index, message in enumerate(conversation.messages):
            _check(message, f"messages[{index}]")
        conversation = conversation.normalized(self._may_think).shielded(self.encoder, limit)
        options, tools = self._options(conversation), conversation.tools
        messages = [
            replace(each, role="system") if each.role == "developer" else each for each in conversation.messages
        ]
        messages = self._abilities.arrange(messages)
        if not conversation.continue_final_message:
            return self._render(
                messages, tools, options | {"add_generation_prompt": conversation.add_generation_prompt}
            )
        *earlier, final = messages
        if not final.content:
            prompt = self._render(earlier, tools, options)
            opening = self._reasoning_opening(prompt)
            return prompt if opening is None else prompt + opening + final.reasoning_content
        marked = [*earlier, replace(final, content=final.content + _END_OF_PREFILL)]
        prompt, mark, _ = self._render(marked, tools, options | {"add_generation_prompt": False}).rpartition(
            _END_OF_PREFILL
        )
        if not mark:
            raise RequestError("continue_final_message", "the model's chat template leaves the final message out")
        return prompt

    def reply_form(self, conversation: Conversation, rendered: str) -> ReplyForm:
        reasoning = conversation.continued_reasoning(rendered, self._may_think) or self._reasoning_after(rendered)
        call_format = self._abilities.call_format if conversation.tools else None
        return ReplyForm(reasoning, call_format, conversation.functions, padded=True)

    def _reasoning_opening(self, prompt: str) -> str | None:
        """What must follow the prompt before reasoning can. None if none can."""
        return {"open": "", "optional": f"{THINK_OPEN}\n"}.get(self._reasoning_after(prompt))

    def _reasoning_after(self, prompt: str) -> Reasoning:
        end = prompt[-256:].rstrip()
        if not self._may_think or end.endswith(THINK_CLOSE):
            return "none"
        return "open" if end.endswith(THINK_OPEN) else "optional"

    def _render(self, messages: list[Message], functions: list[Function], options: dict[str, Any]) -> str:
        tools = [{"type": "function", "function": function} for function in functions] or None
        variables = self._fixed | options | {"messages": list(map(self._as_template_data, messages)), "tools": tools}
        try:
            return (self._tool_template if tools else self._template).render(variables)
        except Exception as error:  # a template is a program, and may fail in any way on input it did not expect
            reason = self.encoder.unshield(str(error))
            raise RequestError("messages", f"the model's chat template refused them: {reason}") from error

    def _as_template_data(self, message: Message) -> dict[str, Any]:
        data = msgspec.to_builtins(message)
        if message.tool_calls:
            data["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in message.tool_calls
            ]
        return data

    def _options(self, conversation: Conversation) -> dict[str, Any]:
        """The template's variables that the request sets."""
        if reserved := self._fixed.keys() & conversation.options.keys():
            raise RequestError(f"chat_template_kwargs.{min(reserved)}", "is set by the server")
        log_unused_options(conversation, self._variables)
        thinking, options = read_thinking(conversation), dict(conversation.options)
        if thinking.enabled is not None:
            options |= dict.fromkeys(THINKING_SWITCHES, thinking.enabled)
        if conversation.reasoning_effort is not None:
            options["reasoning_effort"] = conversation.reasoning_effort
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


def _check(message: Message, field: str) -> None:
    for name, used in ("role", message.role == "latest_reminder"), ("tools", message.tools), ("task", message.task):
        if used:
            raise RequestError(f"{field}.{name}", "this model's chat format does not support it")
