"""ShareGPT's conversations. They have text but no times or token counts, so those are made up."""

import itertools
import logging
import random
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct, field

from baton.bench.json_lines import parse_json_lines
from baton.bench.synthetic import BLOCK_TOKENS, Conversations
from baton.bench.workload import Message, Request, Workload, blocks_for, estimate_tokens
from baton.errors import BatonError

logger = logging.getLogger(__name__)

_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user", "observation", "tool"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "assistant", "model", "function_call"), "assistant"),
}


class _Turn(Struct):
    speaker: str = field(name="from")
    value: str | None


class _Conversation(Struct):
    conversations: list[_Turn]


def read_sharegpt(path: Path, text: str) -> Workload:
    """Each reply to a user makes a request, which waits for the conversation's previous one."""
    pace, draw, fresh_ids = Conversations(), random.Random(0), itertools.count()
    requests, unanswered, start = [], 0, 0.0
    for number, (where, conversation) in enumerate(parse_json_lines(path, text, _Conversation)):
        exchanges = list(_exchanges(where, conversation.conversations))
        hash_ids: tuple[int, ...] = ()
        for turn, (messages, reply_tokens) in enumerate(exchanges):
            length = messages[-1].end
            hash_ids += tuple(itertools.islice(fresh_ids, blocks_for(length, BLOCK_TOKENS) - len(hash_ids)))
            requests.append(Request(start + turn * pace.pause_s, length, reply_tokens, hash_ids, messages, number))
        unanswered += not exchanges
        start += draw.expovariate(pace.per_second)
    if not requests:
        raise BatonError(f"{path} has no conversation in which a user is answered")
    if unanswered:
        logger.warning("%s: left out %d of its conversations, in which no user is answered", path, unanswered)
    return Workload.of(path.name, BLOCK_TOKENS, requests)


def _role(where: str, turn: _Turn) -> str:
    if role := _ROLES.get(turn.speaker.strip().lower()):
        return role
    raise BatonError(f"{where}: a turn is from {turn.speaker[:40]!r}, which is not one of {', '.join(_ROLES)}")


def _exchanges(where: str, turns: list[_Turn]) -> Iterator[tuple[tuple[Message, ...], int]]:
    """Each prompt, with its reply's length. Chat templates want roles to alternate, starting with the user's."""
    messages: list[Message] = []
    spoken = (turn for turn in turns if turn.value and not turn.value.isspace())
    for role, run in itertools.groupby(spoken, lambda turn: _role(where, turn)):
        # Scraped text holds halves of surrogate pairs, which no JSON encoder takes.
        text = "\n\n".join(turn.value or "" for turn in run).encode(errors="replace").decode()
        if role == "assistant":
            if not messages or messages[-1].role != "user":
                continue  # the dataset splits long conversations, and a part may begin with a reply
            yield tuple(messages), estimate_tokens(text)
        messages.append(Message(role, (messages[-1].end if messages else 0) + estimate_tokens(text), text))
