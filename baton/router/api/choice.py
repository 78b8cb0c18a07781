"""One sequence of a reply: the backend's tokens, turned into text."""

import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from baton.chat.conversation import ToolCall
from baton.chat.detokenizer import Detokenizer
from baton.chat.reply_parser import ReplyParser
from baton.errors import UnavailableError
from baton.router.generation import Backend, Generation, Served, Update
from baton.sampling import Logprobs


class Echo(Struct):
    """A prompt, to be shown before its reply."""

    tokens: list[int]
    text: str
    text_offsets: list[int]
    logprobs: list[Logprobs] = []  # if they were asked for, one for each token but the first


class Delta(Struct, gc=False):
    """What one choice has gained."""

    index: int
    tokens: list[int] = []
    logprobs: list[Logprobs] = []
    text: str = ""
    text_offsets: list[int] = []  # where each token starts in the choice's text, if logprobs were asked for
    reasoning: str = ""
    tool_calls: list[tuple[int, ToolCall]] = []  # each with its rank among the choice's calls
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    echo: Echo | None = None  # in a choice's first delta

    def logprob_count(self) -> int:
        entries = [*self.logprobs, *(self.echo.logprobs if self.echo else ())]
        return len(entries) * (1 + len(entries[0].top_ids)) if entries else 0


# Deals with a delta at once if it can, and says whether it did. It is never given a choice's last.
Taker = Callable[[Delta], bool]


class Choice:
    def __init__(
        self,
        index: int,
        generation: Generation,
        detokenizer: Detokenizer | None,
        parser: ReplyParser | None,
        echo: Echo | None,
        echo_only: bool,
    ) -> None:
        self.index = index
        self.generation = generation
        self.served = Served()
        self.cached_tokens = 0
        self.completion_tokens = 0
        self._detokenizer = detokenizer
        self._parser = parser
        self._wants_offsets = generation.sampling.top_logprobs is not None
        self._calls = 0
        self._unsent_echo = echo
        self._echo_only = echo_only
        self._reply_offset = len(echo.text) if echo else 0

    async def deltas(self, backend: Backend, take: Taker | None = None) -> AsyncGenerator[Delta]:
        """Those that `take` leaves."""
        async with aclosing(backend.generate(self.generation, partial(self._read, take))) as deltas:
            async for delta in deltas:
                if delta.finish_reason:
                    break  # so that after a stop string, generation ends before the client is written to
                yield delta
            else:
                raise UnavailableError("generation ended before the reply was complete")
        yield delta

    def _read(self, take: Taker | None, update: Update) -> Delta | None:
        self.served, self.cached_tokens = update.served, update.cached_tokens
        delta = Delta(self.index, update.tokens, update.logprobs)
        delta.finish_reason = update.finish_reason
        if self._unsent_echo:
            delta.echo, self._unsent_echo = replace(self._unsent_echo, logprobs=update.prompt_logprobs), None
            if self._echo_only:
                return Delta(self.index, finish_reason="length", echo=delta.echo)
        if detokenizer := self._detokenizer:
            if len(delta.tokens) > 1 or delta.finish_reason or self._wants_offsets:
                self._detokenize(detokenizer, delta)
            else:  # nearly every update
                delta.text = detokenizer.push(delta.tokens[0])
                if detokenizer.stopped:
                    delta.finish_reason = "stop"
        if self._parser:
            self._parse(self._parser, delta)
        self.completion_tokens += len(delta.tokens)
        return None if take and not delta.finish_reason and take(delta) else delta

    def _detokenize(self, detokenizer: Detokenizer, delta: Delta) -> None:
        stop_token_at = len(delta.tokens) if delta.finish_reason == "stop" else 0
        for count, token in enumerate(delta.tokens, 1):
            delta.text_offsets.append(self._reply_offset + detokenizer.characters)
            if count == stop_token_at and token in self.generation.sampling.stop_token_ids:
                break
            delta.text += detokenizer.push(token)
            if detokenizer.stopped:
                delta.tokens, delta.logprobs = delta.tokens[:count], delta.logprobs[:count]
                delta.finish_reason = "stop"
                break
        if delta.finish_reason:
            delta.text += detokenizer.flush()

    def _parse(self, parser: ReplyParser, delta: Delta) -> None:
        parsed = parser.feed(delta.text, last=delta.finish_reason is not None)
        delta.text, delta.reasoning = parsed.content, parsed.reasoning
        for call in parsed.tool_calls:
            call.id = f"call_{secrets.token_hex(12)}"
            delta.tool_calls.append((self._calls, call))
            self._calls += 1
        if delta.finish_reason == "stop" and self._calls:
            delta.finish_reason = "tool_calls"
