"""What to ask of a server, and when. A prompt is only described here; prompts.py spells it out."""

import functools
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from baton.errors import BatonError

MAX_PROMPT_TOKENS = 1 << 24
CHARACTERS_PER_TOKEN = 4  # about right for English


class Message(Struct, frozen=True):
    role: str
    end: int  # the prompt's tokens up to the end of this message
    text: str = ""  # if the trace has it


class Request(Struct, frozen=True):
    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    hash_ids: tuple[int, ...]  # one for each block of the prompt, the last possibly partial; equal ids, equal tokens
    messages: tuple[Message, ...] = ()  # none means one from the user; the prompt may be cut short of their end
    conversation: int | None = None  # requests with the same one wait for each other's replies

    @property
    def has_text(self) -> bool:
        return bool(self.messages and self.messages[0].text)


class Workload(Struct, frozen=True):
    name: str
    block_tokens: int
    requests: tuple[Request, ...]  # at least one, in order of arrival, from time 0

    @classmethod
    def of(cls, name: str, block_tokens: int, requests: list[Request]) -> Self:
        ordered = sorted(requests, key=lambda request: request.arrival_s)
        start = ordered[0].arrival_s
        return cls(name, block_tokens, tuple(replace(each, arrival_s=each.arrival_s - start) for each in ordered))

    @property
    def rate(self) -> float | None:
        """Mean requests per second, or None if all arrive at once."""
        span = self.requests[-1].arrival_s
        return (len(self.requests) - 1) / span if span else None

    def chains(self) -> list[list[Request]]:
        """The runs of requests that are sent one after another, in order of their first arrivals."""
        chains: dict[int, list[Request]] = {}
        for index, request in enumerate(self.requests):
            chains.setdefault(~index if request.conversation is None else request.conversation, []).append(request)
        return list(chains.values())

    def first(self, count: int) -> Self:
        return replace(self, requests=self.requests[:count])

    def at_rate(self, rate: float) -> Self:
        """Stretches time evenly, so that bursts stay bursts."""
        if self.rate is None:
            raise BatonError(f"the chosen requests of {self.name} all arrive at once, so they have no rate to change")
        stretch = self.rate / rate
        return replace(self, requests=tuple(replace(it, arrival_s=it.arrival_s * stretch) for it in self.requests))

    def scaled(self, prompts: float = 1, outputs: float = 1) -> Self:
        """Blocks grow or shrink with the prompts, so that requests share the same blocks as before."""
        block = max(1, round(self.block_tokens * prompts))

        def scale(tokens: int) -> int:
            return blocks_for(tokens * block, self.block_tokens)

        scale_message = functools.cache(lambda message: replace(message, end=scale(message.end)))  # turns share them
        requests = tuple(
            replace(
                request,
                prompt_tokens=scale(request.prompt_tokens),
                messages=tuple(map(scale_message, request.messages)),
                output_tokens=max(1, round(request.output_tokens * outputs)),
            )
            for request in self.requests
        )
        if max(request.prompt_tokens for request in requests) > MAX_PROMPT_TOKENS:
            raise BatonError(f"{self.name} would have a prompt of over {MAX_PROMPT_TOKENS:,} tokens")
        return replace(self, block_tokens=block, requests=requests)

    def clipped(self, max_prompt_tokens: int) -> Self:
        """Cuts the ends off longer prompts."""
        blocks = blocks_for(max_prompt_tokens, self.block_tokens)
        requests = tuple(
            replace(each, prompt_tokens=min(each.prompt_tokens, max_prompt_tokens), hash_ids=each.hash_ids[:blocks])
            for each in self.requests
        )
        return replace(self, requests=requests)

    def ideal_hit_rate(self) -> float:
        """The share of prompt tokens that one unbounded cache would hold, were it filled as each request arrived."""
        seen: dict[int, int] = {}  # the tokens of each block that some prompt had
        hits = 0
        for request in self.requests:
            matching = True
            for index, hash_id in enumerate(request.hash_ids):
                size = min(self.block_tokens, request.prompt_tokens - index * self.block_tokens)
                held = seen.get(hash_id, 0)
                hits += min(size, held) if matching else 0
                matching &= held >= size
                seen[hash_id] = max(size, held)
        return hits / sum(request.prompt_tokens for request in self.requests)


def estimate_tokens(text: str) -> int:
    return blocks_for(len(text), CHARACTERS_PER_TOKEN)


def blocks_for(tokens: int, block_tokens: int) -> int:
    return -(-tokens // block_tokens)
