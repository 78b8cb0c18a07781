"""Reads the settings that a request gives to a chat format: thinking, effort and `chat_template_kwargs`."""

import logging
from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

from baton.chat.conversation import Conversation
from baton.errors import RequestError

logger = logging.getLogger(__name__)

THINKING_SWITCHES = ("enable_thinking", "thinking")


class Thinking(NamedTuple):
    """None leaves a setting to the model."""

    enabled: bool | None
    effort: Any  # unchecked
    effort_field: str


def read_thinking(conversation: Conversation) -> Thinking:
    """Clients have several ways to ask for each setting, which must agree."""
    options, field = conversation.options, "reasoning_effort"
    effort: Any = conversation.reasoning_effort
    switches = {conversation.thinking}
    for name in THINKING_SWITCHES:
        if not isinstance(options.get(name), bool | None):
            raise RequestError(f"chat_template_kwargs.{name}", "must be true or false")
        switches.add(options.get(name))
    if options.get(field) is not None:
        if effort not in (None, options[field]):
            raise RequestError(f"chat_template_kwargs.{field}", f"contradicts {field}")
        effort, field = options[field], f"chat_template_kwargs.{field}"
    if effort == "none":
        switches.add(False)
        effort = None
    switches.discard(None)
    if len(switches) > 1:
        raise RequestError("chat_template_kwargs", "thinking is turned both on and off")
    return Thinking(switches.pop() if switches else None, effort, field)


def log_unused_options(conversation: Conversation, used: Collection[str]) -> None:
    """An option that the format never reads cannot change the reply, so it is no reason to refuse a request."""
    unused = conversation.options.keys() - {*used, *THINKING_SWITCHES, "reasoning_effort"}
    for name in sorted(unused)[:8]:
        _log_once(name[:64])


@lru_cache(1024)
def _log_once(name: str) -> None:
    logger.warning("ignoring %r in chat_template_kwargs: this model's chat format has no such option", name)
