"""Asks for the same replies in several ways, and notes how each was served."""

import asyncio
import random
import secrets
from typing import Any, NamedTuple

from baton.bench.server import Server, ServerError

_TOKEN_IDS = range(16, 256)  # which every vocabulary has
_COPIES_IN_A_BATCH = 3
SECOND_TURN = "as a second turn"


class Reply(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    route: str
    cached_tokens: int


class Pair(NamedTuple):
    way: str
    alone: Reply  # to the same request, served cold and by itself
    other: Reply


async def ask_in_every_way(server: Server, model: str, longest: int, reply_tokens: int = 32) -> list[Pair]:
    """Prompts have lengths from 1 to `longest`, so that any policy that uses both routes takes both."""

    async def ask(prompt: list[int], salt: str = "") -> Reply:
        options = {"max_tokens": reply_tokens, "temperature": 0.8, "seed": len(prompt), "ignore_eos": True}
        wanted = {"logprobs": 0, "return_token_ids": True, "cache_salt": salt or secrets.token_hex(8)}
        return _read(await server.call("/v1/completions", {"model": model, "prompt": prompt, **options, **wanted}))

    lengths = sorted({1, *(max(1, longest * 2 // 3 >> 2 * power) for power in range(6)), longest})
    prompts, pairs = [random.Random(length).choices(_TOKEN_IDS, k=length) for length in lengths], []
    alone = []
    for prompt in prompts:
        salt = secrets.token_hex(8)
        alone.append(first := await ask(prompt, salt))
        pairs.append(Pair("after a prefix hit", first, await ask(prompt, salt)))
        second_turn = prompt + first.token_ids + prompt[:8]
        pairs.append(Pair(SECOND_TURN, await ask(second_turn), await ask(second_turn, salt)))
    together = await asyncio.gather(*map(ask, prompts * _COPIES_IN_A_BATCH))
    return pairs + [Pair("in a batch", *pair) for pair in zip(alone * _COPIES_IN_A_BATCH, together, strict=True)]


def _read(answer: dict[str, Any]) -> Reply:
    try:
        choice, cached = answer["choices"][0], answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        return Reply(choice["token_ids"], choice["logprobs"]["token_logprobs"], answer["baton"]["route"], cached)
    except (LookupError, TypeError) as error:  # as from another kind of server, or through a gateway
        raise ServerError("a reply lacks its token ids, log-probabilities, cached tokens or route") from error
