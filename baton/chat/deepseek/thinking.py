"""Reads the several ways in which clients ask for thinking."""

from typing import Any, NamedTuple

from baton.chat.conversation import Conversation
from baton.errors import RequestError


class Thinking(NamedTuple):
    enabled: bool
    effort: Any  # unchecked, and None for the model's default
    effort_field: str


def read_thinking(conversation: Conversation) -> Thinking:
    """It is on by default."""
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
        effort = None
    if len(switches) > 1:
        raise RequestError("chat_template_kwargs", "thinking is turned both on and off")
    return Thinking(False not in switches, effort, field)
