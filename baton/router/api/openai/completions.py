"""The /v1/completions and /v1/chat/completions endpoints, which lay their choices out alike."""

import secrets
import time
from abc import abstractmethod

from msgspec import Raw

from baton.chat.events import CallArguments, CallStart, ContentText, Event, ReasoningText
from baton.router.api.choice import Delta
from baton.router.api.endpoint import Endpoint, Frame, Json, encode, frame_of
from baton.router.api.failures import Failure
from baton.router.api.fields import Fields
from baton.router.api.openai.errors import error_body
from baton.router.api.openai.requests import start_chat, start_completion
from baton.router.api.reply import Reply
from baton.router.api.token_names import TokenNames
from baton.router.api.tools import new_call_id
from baton.sampling import Logprobs

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

_TEXT_CONTENTS: dict[type[Event], Json] = {
    ContentText: {"content": ""},
    ReasoningText: {"content": "", "reasoning_content": ""},
}


def _event(body: Json) -> bytes:
    return b"data: %b\n\n" % encode(body)


class _ChoicesEndpoint(Endpoint):
    id_prefix: str
    whole_object: str
    chunk_object: str
    whole_field: str  # the field of a choice that holds its content
    chunk_field: str

    async def start(self, request: Fields) -> None:
        self.stream = request.take("stream", bool, False)
        stream_options = request.section("stream_options")
        self._usage_chunk = stream_options.take("include_usage", bool, False)
        self._usage_in_every_chunk = stream_options.take("continuous_usage_stats", bool, False)
        stream_options.finish()
        self._token_ids = request.take("return_token_ids", bool, False)
        as_ids = request.take("return_tokens_as_token_ids", bool, False)
        self._names = TokenNames(self.service.tokenizer, as_ids=as_ids)
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if self.stream else self.whole_object,
            "created": int(time.time()),
            "model": self.service.model_name,
        }
        self._content_field = self.chunk_field if self.stream else self.whole_field
        self.reply = await self._start_reply(request)
        self._logprobs_wanted = self.reply.choices[0].generation.sampling.top_logprobs is not None
        self._unfinished = len(self.reply.choices)
        # Where a choice's chunks differ only in their content, the bytes around it are encoded once.
        self._frames: list[Frame] = []
        if self.stream and not (self._logprobs_wanted or self._token_ids or self._usage_in_every_chunk):
            self._frames = [self._frame(choice.index, "") for choice in self.reply.choices]

    def whole(self, totals: list[Delta]) -> Json:
        choices = [self._choice(total, self._content(total)) for total in totals]
        return {**self._head, "choices": choices, "usage": self._usage(), "baton": self.reply.served}

    def events(self, delta: Delta) -> bytes:
        content = self._content(delta)
        if self._frames and not delta.finish_reason:
            return encode(content).join(self._frames[delta.index])
        chunks: list[Json] = [{**self._head, "choices": [self._choice(delta, content)]}]
        if self._usage_in_every_chunk:
            chunks[0]["usage"] = self._usage()
        self._unfinished -= delta.finish_reason is not None
        if not self._unfinished:
            if self._usage_chunk:
                chunks.append({**self._head, "choices": [], "usage": self._usage()})
            chunks[-1]["baton"] = self.reply.served
        return b"".join(map(_event, chunks))

    def last_events(self) -> bytes:
        return b"data: [DONE]\n\n"

    def failure_events(self, failure: Failure) -> bytes:
        return _event(error_body(failure))

    def _frame(self, index: int, content: Json | str) -> Frame:
        """The last string in `content` is empty, and marks the place for each chunk's own text."""
        return frame_of(_event({**self._head, "choices": [self._choice(Delta(index), content)]}))

    def _choice(self, delta: Delta, content: Json | str) -> Json:
        choice: Json = {
            "index": delta.index,
            self._content_field: content,
            "logprobs": self._logprobs(delta) if self._logprobs_wanted else None,
            "finish_reason": delta.finish_reason,
        }
        if self._token_ids:
            choice["token_ids"] = delta.tokens
        return choice

    def _usage(self) -> Json:
        usage = self.reply.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    @abstractmethod
    async def _start_reply(self, request: Fields) -> Reply: ...

    @abstractmethod
    def _content(self, delta: Delta) -> Json | str: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json:
        """Each token's entry is encoded as it is built. A long reply would otherwise be millions of objects."""


class Completions(_ChoicesEndpoint):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    whole_field = chunk_field = "text"

    async def _start_reply(self, request: Fields) -> Reply:
        return await start_completion(request, self.service, self.context)

    def events(self, delta: Delta) -> bytes:
        if self._frames and not (delta.finish_reason or delta.echo):
            return encode(delta.text).join(self._frames[delta.index])
        return super().events(delta)

    def _content(self, delta: Delta) -> str:
        return delta.echo.text + delta.text if delta.echo else delta.text

    def _logprobs(self, delta: Delta) -> Json:
        tokens, offsets = delta.tokens, delta.text_offsets or [0] * len(delta.tokens)
        entries: list[Logprobs | None] = [*delta.logprobs]
        if echo := delta.echo:
            tokens, offsets = echo.tokens + tokens, echo.text_offsets + offsets
            entries = [None, *echo.logprobs, *entries]  # nothing predicts a prompt's first token
        return {
            "tokens": [self._names.name(token) for token in tokens],
            "token_logprobs": [entry and max(entry.chosen, _IMPOSSIBLE) for entry in entries],
            "top_logprobs": [entry and self._top(token, entry) for token, entry in zip(tokens, entries, strict=True)],
            "text_offset": offsets,
        }

    def _top(self, token: int, entry: Logprobs) -> Raw:
        pairs = zip([*entry.top_ids, token], [*entry.top_values, entry.chosen], strict=True)
        return Raw(encode({self._names.name(candidate): max(value, _IMPOSSIBLE) for candidate, value in pairs}))


class ChatCompletions(_ChoicesEndpoint):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    whole_field = "message"
    chunk_field = "delta"

    async def _start_reply(self, request: Fields) -> Reply:
        self._text_frames: dict[int, dict[type[Event], Frame]] = {}  # by the index of each choice that has begun
        return await start_chat(request, self.service, self.context)

    def events(self, delta: Delta) -> bytes:
        if len(delta.events) == 1 and not delta.finish_reason and (frames := self._text_frames.get(delta.index)):
            event = delta.events[0]
            if type(event) is ContentText or type(event) is ReasoningText:
                return encode(event.text).join(frames[type(event)])
        return super().events(delta)

    def _content(self, delta: Delta) -> Json:
        message: Json = {"content": ""}
        if delta.index not in self._text_frames:
            message["role"] = "assistant"
            contents = _TEXT_CONTENTS.items() if self._frames else ()
            self._text_frames[delta.index] = {kind: self._frame(delta.index, content) for kind, content in contents}
        for event in delta.events:
            if type(event) is ContentText:
                message["content"] += event.text
            elif type(event) is ReasoningText:
                message["reasoning_content"] = message.get("reasoning_content", "") + event.text
            elif type(event) is CallStart:
                call = {"index": event.index} if self.stream else {}
                function = {"name": event.name, "arguments": ""}
                message.setdefault("tool_calls", []).append(
                    {**call, "id": new_call_id(), "type": "function", "function": function}
                )
            elif type(event) is CallArguments:
                calls = message.setdefault("tool_calls", [{"index": event.index, "function": {"arguments": ""}}])
                calls[-1]["function"]["arguments"] += event.text
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        return message

    def _usage(self) -> Json:
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": self.reply.reasoning_tokens()}}

    def _logprobs(self, delta: Delta) -> Json:
        return {"content": [self._entry(*pair) for pair in zip(delta.tokens, delta.logprobs, strict=True)]}

    def _entry(self, token: int, entry: Logprobs) -> Raw:
        top = list(map(self._candidate, entry.top_ids, entry.top_values))
        return Raw(encode(self._candidate(token, entry.chosen) | {"top_logprobs": top}))

    def _candidate(self, token: int, logprob: float) -> Json:
        names = self._names
        return {"token": names.name(token), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(names.bytes_of(token))}
