"""Makes up conversations, in which each turn's prompt extends the one before."""

import itertools
import random

from msgspec import Struct

from baton.bench.workload import Message, Request, Workload, blocks_for
from baton.errors import BatonError

BLOCK_TOKENS = 16
_MAX_BLOCKS = 1 << 26  # over all prompts: half a gigabyte of ids


class Conversations(Struct, frozen=True, kw_only=True):
    """Lengths and pauses are means: each is drawn evenly from half of it to one and a half times it."""

    count: int = 32
    per_second: float = 1.0  # they start as a Poisson process
    turns: int = 4
    pause_s: float = 5.0  # from one turn's arrival to the next one's
    system_tokens: int = 256  # shared by all, exact, and rounded down to whole blocks
    opening_tokens: int = 1024
    follow_up_tokens: int = 64
    reply_tokens: int = 64
    seed: int = 0
    agents: bool = False  # a turn also waits for the last one's reply, and later messages have a long tail of lengths


# A long shared prompt of instructions and tools, then many turns that each add a tool's result.
AGENTS = Conversations(
    count=16,
    per_second=0.5,
    turns=20,
    pause_s=3.0,
    system_tokens=8192,
    opening_tokens=2048,
    follow_up_tokens=512,
    reply_tokens=192,
    agents=True,
)


def long_agents(count: int, context: int = 1 << 16) -> Conversations:
    """Prompts of `context` tokens on average, 90% of them seen before. V4.1's published figures are for 64k."""
    scale = context / (1 << 16)
    return Conversations(
        count=count,
        turns=10,
        system_tokens=round(8192 * scale),
        opening_tokens=round(43_800 * scale),
        follow_up_tokens=round(2600 * scale),
        reply_tokens=max(8, round(400 * scale)),
        agents=True,
    )


def converse(shape: Conversations) -> Workload:
    longest = shape.system_tokens + shape.opening_tokens + shape.turns * (shape.follow_up_tokens + shape.reply_tokens)
    if shape.count * shape.turns * blocks_for(longest, BLOCK_TOKENS) > _MAX_BLOCKS:
        raise BatonError(f"these conversations come to over {_MAX_BLOCKS * BLOCK_TOKENS:,} prompt tokens")
    draw = random.Random(shape.seed)

    def about(tokens: int) -> int:
        return max(1, round(tokens * draw.uniform(0.5, 1.5)))

    def follow_up() -> int:
        if not shape.agents:
            return about(shape.follow_up_tokens)
        return max(1, round(shape.follow_up_tokens * draw.lognormvariate(-0.5, 1)))  # the factor's mean is 1

    fresh_ids = itertools.count()
    system = tuple(itertools.islice(fresh_ids, shape.system_tokens // BLOCK_TOKENS))
    requests = []
    start = 0.0
    for number in range(shape.count):
        arrival, hash_ids, length = start, system, len(system) * BLOCK_TOKENS + about(shape.opening_tokens)
        messages: tuple[Message, ...] = (Message("system", len(system) * BLOCK_TOKENS),) if system else ()
        for _ in range(shape.turns):
            messages += (Message("user", length),)
            hash_ids += tuple(itertools.islice(fresh_ids, blocks_for(length, BLOCK_TOKENS) - len(hash_ids)))
            reply = about(shape.reply_tokens)
            requests.append(Request(arrival, length, reply, hash_ids, messages, number if shape.agents else None))
            messages += (Message("assistant", length + reply),)
            length += reply + follow_up()
            arrival += shape.pause_s * draw.uniform(0.5, 1.5)
        start += draw.expovariate(shape.per_second)
    kind = "agents" if shape.agents else "conversations"
    return Workload.of(f"{shape.count} {kind} of {shape.turns} turns", BLOCK_TOKENS, requests)
