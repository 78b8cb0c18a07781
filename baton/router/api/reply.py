"""All the choices of one request, generated side by side."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec import Struct

from baton.chat.events import merge_events
from baton.router.api.choice import Choice, Delta, FastPath
from baton.router.generation import Backend, Served

_STARTS_PER_TURN = 16  # choices that start in one turn of the event loop, so that many do not stall other streams


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Reply:
    def __init__(self, backend: Backend, choices: list[Choice], n: int) -> None:
        """`choices` holds `n` for each prompt in turn."""
        self._backend = backend
        self.choices = choices
        self._first_choices = choices[::n]

    @property
    def served(self) -> Served:
        return self.choices[0].served

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        return Usage(
            prompt_tokens=sum(len(choice.generation.prompt) for choice in self._first_choices),
            completion_tokens=sum(choice.completion_tokens for choice in self.choices),
            cached_tokens=sum(choice.cached_tokens for choice in self._first_choices),
        )

    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    def deltas(self, fast_path: FastPath | None = None) -> AsyncGenerator[Delta]:
        """Nothing is yielded until every choice has begun, so that a refusal comes first. Closing cancels them all.

        With one choice, the deltas that `fast_path` writes are not yielded.
        """
        return self.choices[0].deltas(self._backend, fast_path) if len(self.choices) == 1 else self._interleaved()

    async def whole(self) -> list[Delta]:
        """One delta for each choice, holding all of it."""
        totals = [Delta(choice.index) for choice in self.choices]
        texts: list[list[str]] = [[] for _ in totals]
        async with aclosing(self.deltas()) as deltas:
            async for delta in deltas:
                total = totals[delta.index]
                total.tokens += delta.tokens
                total.logprobs += delta.logprobs
                total.text_offsets += delta.text_offsets
                total.events += delta.events
                total.echo = total.echo or delta.echo
                total.finish_reason = delta.finish_reason
                texts[delta.index].append(delta.text)
        for total, text in zip(totals, texts, strict=True):
            total.text, total.events = "".join(text), merge_events(total.events)
            if len(totals) > 1:
                await asyncio.sleep(0)  # merging many long choices at once would stall other streams
        return totals

    async def _interleaved(self) -> AsyncGenerator[Delta]:
        queue: asyncio.Queue[Delta | Exception] = asyncio.Queue(len(self.choices))
        pumps: list[asyncio.Task[None]] = []
        silent, unfinished = set(range(len(self.choices))), len(self.choices)
        withheld: list[Delta] = []
        try:
            for choice in self.choices:
                pumps.append(asyncio.create_task(self._pump(choice, queue)))
                if len(pumps) % _STARTS_PER_TURN == 0:
                    await asyncio.sleep(0)
            while unfinished:
                item = await queue.get()
                if isinstance(item, Exception):
                    raise item
                silent.discard(item.index)
                unfinished -= item.finish_reason is not None
                withheld.append(item)
                if not silent:
                    for delta in withheld:
                        yield delta
                    withheld.clear()
        finally:
            for pump in pumps:
                pump.cancel()
            await asyncio.wait(pumps)

    async def _pump(self, choice: Choice, queue: asyncio.Queue[Delta | Exception]) -> None:
        try:
            async with aclosing(choice.deltas(self._backend)) as deltas:
                async for delta in deltas:
                    await queue.put(delta)
        except Exception as error:
            await queue.put(error)
