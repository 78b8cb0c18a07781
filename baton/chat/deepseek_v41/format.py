"""Renders a conversation as DeepSeek-V4.1 was trained to read it."""

from typing import Any

import msgspec

from baton.chat.conversation import Conversation, Message
from baton.chat.deepseek_v41.dsml import DSML, write_calls, write_tools
from baton.chat.deepseek_v41.parser import THINK_CLOSE, THINK_OPEN, DeepSeekV41Parser
from baton.chat.prompt_encoder import PromptEncoder
from baton.chat.tokenizer import Tokenizer
from baton.errors import RequestError

_BOS, _EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_SYSTEM, _USER, _ASSISTANT, _REMINDER = "<｜System｜>", "<｜User｜>", "<｜Assistant｜>", "<｜latest_reminder｜>"
_TASKS = ("action", "query", "authority", "domain", "title", "read_url")
_EFFORTS = {"minimal": 50, "low": 50, "medium": 75, "high": 75, "xhigh": 75, "max": 100}
_EFFORT_LINE = "Reasoning Effort: {} (range 1-100, the higher the value, the more thorough the reasoning)\n\n"


class DeepSeekV41Format:
    markers = (THINK_OPEN, THINK_CLOSE, DSML)
    part_separator = "\n\n"

    def __init__(self, tokenizer: Tokenizer) -> None:
        # The role tokens are not flagged as special, so every added token is a control.
        self.encoder = PromptEncoder(tokenizer, {added.content for added in tokenizer.added.values()})

    def render(self, conversation: Conversation) -> str:
        _check(conversation.messages)
        effort = _effort(conversation)
        shielded = msgspec.convert(self.encoder.shield(msgspec.to_builtins(conversation)), Conversation)
        messages = _merge_user_turns(shielded.messages)
        if (effort or shielded.tools) and messages[0].role != "system":
            messages.insert(0, Message("system", ""))
        if effort:
            messages[0].content = _EFFORT_LINE.format(effort) + messages[0].content
        messages[0].tools = shielded.tools + messages[0].tools

        # With tools, all reasoning is kept. Otherwise only that since the last question is.
        reasoning_from = 0 if _has_tools(conversation) else _last_question(messages)
        parts = [_BOS]
        for index, message in enumerate(messages):
            if message.role == "assistant":
                task = messages[index - 1].task if index else ""
                thinks = bool(effort) and index >= reasoning_from
                parts.append(_reply_header(task, thinks))
                if thinks and not task:
                    parts += [message.reasoning_content, THINK_CLOSE]
            parts.append(_body(message))
        parts.append(_reply_header(messages[-1].task, bool(effort)))
        return "".join(parts)

    def reply_parser(self, conversation: Conversation) -> DeepSeekV41Parser:
        thinking = bool(_effort(conversation)) and not conversation.messages[-1].task
        return DeepSeekV41Parser(thinking=thinking, tools=_has_tools(conversation))


def _check(messages: list[Message]) -> None:
    for index, message in enumerate(messages):
        if message.task and message.task not in _TASKS:
            raise RequestError(f"messages[{index}].task", f"must be one of {', '.join(_TASKS)}")


def _has_tools(conversation: Conversation) -> bool:
    return bool(conversation.tools) or any(message.tools for message in conversation.messages)


def _effort(conversation: Conversation) -> int:
    """From 1 to 100 in thinking mode, which is the default, and 0 in chat mode."""
    field = "reasoning_effort"
    effort: Any = conversation.reasoning_effort
    switches = set()
    for name, value in conversation.options.items():
        if name in ("thinking", "enable_thinking") and isinstance(value, bool):
            switches.add(value)
        elif name == "reasoning_effort" and effort in (None, value):
            field, effort = f"chat_template_kwargs.{name}", value
        else:
            problem = "this model takes thinking or enable_thinking (true or false) and one reasoning_effort"
            raise RequestError(f"chat_template_kwargs.{name}", problem)
    if effort == "none":
        switches.add(False)
    if len(switches) > 1:
        raise RequestError("chat_template_kwargs", "thinking is turned both on and off")
    budget = _EFFORTS.get("high" if effort in (None, "none") else str(effort), effort)
    if type(budget) is not int or not 1 <= budget <= 100:
        raise RequestError(field, f"must be none, {', '.join(_EFFORTS)}, or an integer from 1 to 100")
    return 0 if False in switches else budget


def _merge_user_turns(messages: list[Message]) -> list[Message]:
    """Tool results are part of a user turn, and so are consecutive user messages."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and {message.role, runs[-1][-1].role} <= {"user", "tool"} and not runs[-1][-1].task:
            runs[-1].append(message)
        else:
            runs.append([message])
    merged: list[Message] = []
    for run in runs:
        if run[0].role in ("user", "tool"):
            call_order = {call.id: rank for rank, call in enumerate(merged[-1].tool_calls)} if merged else {}
            merged.append(_user_turn(run, call_order))
        else:
            merged.append(run[0])
    return merged


def _user_turn(run: list[Message], call_order: dict[str, int]) -> Message:
    """A turn of tool results alone keeps the role `tool`, since it asks no new question."""
    results = [message for message in run if message.role == "tool"]
    in_call_order = iter(sorted(results, key=lambda result: call_order.get(result.tool_call_id, 0)))
    blocks = [
        f"<tool_result>{next(in_call_order).content}</tool_result>" if message.role == "tool" else message.content
        for message in run
    ]
    return Message("tool" if len(results) == len(run) else "user", "\n\n".join(blocks), task=run[-1].task)


def _last_question(messages: list[Message]) -> int:
    return max((index for index, message in enumerate(messages) if message.role in ("user", "system")), default=0)


def _reply_header(task: str, thinks: bool) -> str:
    header = _ASSISTANT + (THINK_OPEN if thinks else THINK_CLOSE)
    if not task:
        return header
    return f"{header if task == 'action' else ''}<｜{task}｜>"


def _body(message: Message) -> str:
    match message.role:
        case "system":
            return _SYSTEM + message.content + (f"\n\n{write_tools(message.tools)}" if message.tools else "")
        case "assistant":
            return message.content + (f"\n\n{write_calls(message.tool_calls)}" if message.tool_calls else "") + _EOS
        case "latest_reminder":
            return _REMINDER + message.content
        case "user" | "tool":
            return _USER + message.content
