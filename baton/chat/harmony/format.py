"""Gives a checkpoint's Harmony template a conversation in the form that it expects."""

import json
from typing import Any

from baton.chat.conversation import Conversation, Function, Message, Reasoning, ReplyForm
from baton.chat.format_options import read_thinking
from baton.chat.harmony.tokens import ANALYSIS
from baton.chat.template import TemplateFormat
from baton.errors import RequestError

# The model cannot stop reasoning, and has three efforts.
_EFFORTS = (
    dict.fromkeys(("minimal", "low"), "low") | {"medium": "medium"} | dict.fromkeys(("high", "xhigh", "max"), "high")
)


class HarmonyFormat(TemplateFormat):
    def reply_form(self, conversation: Conversation, rendered: str) -> ReplyForm:
        final = conversation.messages[-1]
        reasoning: Reasoning = "optional"
        if conversation.continue_final_message and (final.content or final.reasoning_content):
            reasoning = "none" if final.content else "open"
        call_format = self._abilities.call_format if conversation.tools else None
        return ReplyForm(reasoning, call_format, conversation.functions, has_channels=True)

    def _reasoning_opening(self, prompt: str) -> str:
        return ANALYSIS

    def _render(self, messages: list[Message], functions: list[Function], options: dict[str, Any]) -> str:
        return super()._render(messages, list(map(_with_texts, functions)), options)

    def _as_template_data(self, message: Message) -> dict[str, Any]:
        """The template calls reasoning `thinking`, and takes only one text before a call."""
        data = super()._as_template_data(message)
        if message.reasoning_content:
            data["thinking"] = message.reasoning_content
            if message.tool_calls and message.content:
                data |= {"thinking": f"{message.reasoning_content}\n\n{message.content}", "content": ""}
        return data

    def _options(self, conversation: Conversation) -> dict[str, Any]:
        options, thinking = super()._options(conversation), read_thinking(conversation)
        options.pop("reasoning_effort", None)
        if (effort := thinking.effort or ("low" if thinking.enabled is False else None)) is None:
            return options
        if not isinstance(effort, str) or effort not in _EFFORTS:
            raise RequestError(thinking.effort_field, f"must be one of none, {', '.join(_EFFORTS)} for this model")
        return options | {"reasoning_effort": _EFFORTS[effort]}


def _with_texts(function: Function) -> Function:
    """The template joins a tool's description, and the default of a choice, to its own text: both must be strings."""

    def with_text_default(schema: Any) -> Any:
        is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if is_choice and not isinstance(schema.get("default", ""), str):
            return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
        return schema

    function = function | {"description": function.get("description") or ""}
    if isinstance(properties := (function.get("parameters") or {}).get("properties"), dict):
        properties = {name: with_text_default(schema) for name, schema in properties.items()}
        function["parameters"] = function["parameters"] | {"properties": properties}
    return function
