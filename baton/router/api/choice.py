"""One sequence of a reply: the backend's tokens, turned into text or into a chat's events."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from baton.chat.detokenizer import Detokenizer
from baton.chat.events import CallArguments, CallEnd, ContentText, Event, ReasoningText
from baton.chat.reply_parser import ReplyParser
from baton.errors import UnavailableError
from baton.router.generation import Backend, Generation, Served, Update
from baton.sampling import Logprobs

_TEXTS = ContentText, ReasoningText, CallArguments


class Echo(Struct):
    """A prompt, to be shown before its reply."""

    tokens: list[int]
    text: str
    text_offsets: list[int]
    logprobs: list[Logprobs] = []  # if they were asked for, one for each token but the first


class Delta(Struct, gc=False):
    """What one choice has gained. A completion gains `text`, and a chat `events`."""

    index: int
    tokens: list[int] = []
    logprobs: list[Logprobs] = []
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    text: str = ""
    events: list[Event] = []
    text_offsets: list[int] = []  # where each token starts in the choice's text, if logprobs were asked for
    echo: Echo | None = None  # in a choice's first delta

    def logprob_count(self) -> int:
        entries = [*self.logprobs, *(self.echo.logprobs if self.echo else ())]
        return len(entries) * (1 + len(entries[0].top_ids)) if entries else 0


# Writes a delta to the client if that needs no waiting, and says whether it did. This spares waking the request's
# task for every token. It is never given a choice's last delta.
FastPath = Callable[[Delta], bool]


class PlainChat:
    """Takes the parser's place where a reply can hold neither reasoning nor calls."""

    reasoning_tokens = 0
    calls = 0

    def feed(self, text: str) -> list[Event]:
        return [ContentText(text)] if text else []

    def finish(self, *, cut: bool) -> list[Event]:
        return []


class Choice:
    def __init__(
        self,
        index: int,
        generation: Generation,
        detokenizer: Detokenizer | None,
        parser: ReplyParser | PlainChat | None,
        echo: Echo | None,
        echo_only: bool,
    ) -> None:
        """A chat has a `parser`, and a completion has none."""
        self.index = index
        self.generation = generation
        self.served = Served()
        self.cached_tokens = 0
        self.completion_tokens = 0
        self._detokenizer = detokenizer
        self._parser = parser
        self._wants_offsets = generation.sampling.top_logprobs is not None
        self._unsent_echo = echo
        self._echo_only = echo_only
        self._reply_offset = len(echo.text) if echo else 0

    @property
    def reasoning_tokens(self) -> int:
        return min(self._parser.reasoning_tokens, self.completion_tokens) if self._parser else 0

    @property
    def stop_string(self) -> str:
        """The one that ended the reply, if one did."""
        return self._detokenizer.stopped if self._detokenizer else ""

    async def deltas(self, backend: Backend, fast_path: FastPath | None = None) -> AsyncGenerator[Delta]:
        """The deltas that `fast_path` has not written."""
        async with aclosing(backend.generate(self.generation, partial(self._read, fast_path))) as deltas:
            async for delta in deltas:
                if delta.finish_reason:
                    break  # After a stop string the worker is still generating, so cancel it before writing.
                yield delta
            else:
                raise UnavailableError("generation ended before the reply was complete")
        yield delta

    def _read(self, fast_path: FastPath | None, update: Update) -> Delta | None:
        self.served, self.cached_tokens = update.served, update.cached_tokens
        delta = Delta(self.index, update.tokens, update.logprobs, update.finish_reason)
        if self._unsent_echo:
            delta.echo, self._unsent_echo = replace(self._unsent_echo, logprobs=update.prompt_logprobs), None
            if self._echo_only:
                return Delta(self.index, finish_reason="length", echo=delta.echo)
        if detokenizer := self._detokenizer:
            if len(delta.tokens) > 1 or delta.finish_reason or self._wants_offsets:
                self._decode(detokenizer, delta)
            else:  # nearly every update is one token in mid-reply
                text = detokenizer.push(delta.tokens[0])
                if self._parser:
                    delta.events = self._parser.feed(text)
                else:
                    delta.text = text
                if detokenizer.stopped:
                    delta.finish_reason = "stop"
                    self._finish(detokenizer, delta)
        self.completion_tokens += len(delta.tokens)
        return None if fast_path and not delta.finish_reason and fast_path(delta) else delta

    def _decode(self, detokenizer: Detokenizer, delta: Delta) -> None:
        stop_token_at = len(delta.tokens) if delta.finish_reason == "stop" else 0
        for count, token in enumerate(delta.tokens, 1):
            if self._wants_offsets:
                delta.text_offsets.append(self._reply_offset + detokenizer.characters)
            if count == stop_token_at and token in self.generation.sampling.stop_token_ids:
                break
            self._add_text(detokenizer.push(token), delta)
            if detokenizer.stopped:
                delta.tokens, delta.logprobs = delta.tokens[:count], delta.logprobs[:count]
                delta.finish_reason = "stop"
                break
        if delta.finish_reason:
            self._finish(detokenizer, delta)

    def _add_text(self, text: str, delta: Delta) -> None:
        if not self._parser:
            delta.text += text
            return
        events = delta.events
        for event in self._parser.feed(text):
            last = events[-1] if events else None
            if isinstance(last, _TEXTS) and type(event) is type(last):
                last.text += event.text
            else:
                events.append(event)

    def _finish(self, detokenizer: Detokenizer, delta: Delta) -> None:
        if withheld := detokenizer.flush():
            self._add_text(withheld, delta)
        if self._parser:
            cut = delta.finish_reason == "length" or bool(detokenizer.stopped)
            delta.events += self._parser.finish(cut=cut)
            call_was_cut = cut and any(isinstance(event, CallEnd) and not event.complete for event in delta.events)
            if delta.finish_reason == "stop" and self._parser.calls and not call_was_cut:
                delta.finish_reason = "tool_calls"
