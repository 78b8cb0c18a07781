"""One request's state in the router."""

import asyncio
import time
from dataclasses import dataclass

from msgspec import structs

from baton import messages as m
from baton.cache.hashing import BlockHashes
from baton.cache.manager import BlockIndices
from baton.errors import BatonError
from baton.router.generation import Generation, Served, Update
from baton.router.members import Member
from baton.router.policy import Rule
from baton.sampling import FinishReason, Logprobs


@dataclass
class Handoff:
    transfer: int
    prefill: Member
    predicted_tokens: int


class Request:
    def __init__(self, generation: Generation, block_tokens: int) -> None:
        prompt = generation.prompt
        self.job = m.Job(list(prompt), len(prompt), generation.sampling, generation.cache_salt)
        self.hashes = BlockHashes(self.job.tokens, block_tokens, generation.cache_salt)
        self.served = Served()
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.last_event = time.monotonic()
        # The current placement:
        self.id = 0
        self.decode: Member | None = None
        self.rule = Rule(None, "")
        self.admitted = False
        self.wanted: BlockIndices = {}
        self.handoff: Handoff | None = None
        self.prefills_lost = 0

        self._delivered = len(prompt)
        self._logprobs: list[Logprobs] = []
        self._error: BatonError | None = None
        self._news = asyncio.Event()

    @property
    def has_output(self) -> bool:
        return len(self.job.tokens) > self.job.prompt_length

    def add(self, token: m.Token) -> None:
        self.job.tokens.append(token.token)
        if token.logprobs is not None:
            self._logprobs.append(token.logprobs)
        self.finish_reason = token.finish_reason
        self._news.set()

    def fail(self, error: BatonError) -> None:
        self._error = error
        self._news.set()

    async def next_update(self) -> Update:
        """Whatever has arrived since the last call, so a slow reader gets fewer and larger updates."""
        while self._delivered == len(self.job.tokens):
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        tokens, self._delivered = self.job.tokens[self._delivered :], len(self.job.tokens)
        logprobs, self._logprobs = self._logprobs, []
        return Update(tokens, logprobs, self.finish_reason, structs.replace(self.served), self.cached_tokens)
