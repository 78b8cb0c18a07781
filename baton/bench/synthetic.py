"""Makes up conversations, in which each turn's prompt extends the one before."""

import itertools
import random

from msgspec import Struct

from baton.bench.workload import Request, Workload, blocks_for
from baton.errors import BatonError

_BLOCK_TOKENS = 16
_MAX_BLOCKS = 1 << 26  # over all prompts: half a gigabyte of ids


class Conversations(Struct, frozen=True, kw_only=True):
    """Lengths and pauses are means: each is drawn evenly from half of it to one and a half times it."""

    count: int = 32
    per_second: float = 1.0  # they start as a Poisson process
    turns: int = 4
    pause_s: float = 5.0  # from one turn's arrival to the next one's, whether or not it has been answered
    system_tokens: int = 256  # shared by all, exact, and rounded down to whole blocks
    opening_tokens: int = 1024
    follow_up_tokens: int = 64
    reply_tokens: int = 64
    seed: int = 0


def converse(shape: Conversations) -> Workload:
    longest = shape.system_tokens + shape.opening_tokens + shape.turns * (shape.follow_up_tokens + shape.reply_tokens)
    if shape.count * shape.turns * blocks_for(longest, _BLOCK_TOKENS) > _MAX_BLOCKS:
        raise BatonError(f"these conversations come to over {_MAX_BLOCKS * _BLOCK_TOKENS:,} prompt tokens")
    draw = random.Random(shape.seed)

    def about(tokens: int) -> int:
        return max(1, round(tokens * draw.uniform(0.5, 1.5)))

    fresh_ids = itertools.count()
    system = tuple(itertools.islice(fresh_ids, shape.system_tokens // _BLOCK_TOKENS))
    requests = []
    start = 0.0
    for _ in range(shape.count):
        arrival, hash_ids, length = start, system, len(system) * _BLOCK_TOKENS + about(shape.opening_tokens)
        for _ in range(shape.turns):
            hash_ids += tuple(itertools.islice(fresh_ids, blocks_for(length, _BLOCK_TOKENS) - len(hash_ids)))
            reply = about(shape.reply_tokens)
            requests.append(Request(arrival, length, reply, hash_ids))
            length += reply + about(shape.follow_up_tokens)
            arrival += shape.pause_s * draw.uniform(0.5, 1.5)
        start += draw.expovariate(shape.per_second)
    return Workload.of(f"{shape.count} conversations of {shape.turns} turns", _BLOCK_TOKENS, requests)
