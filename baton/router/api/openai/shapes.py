"""Lays replies out as OpenAI's completions and chat completions."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from baton.router.api.choice import Delta
from baton.router.api.failures import Failure
from baton.router.api.fields import Fields
from baton.router.api.reply import Reply
from baton.router.api.service import TextService
from baton.router.api.token_names import TokenNames
from baton.router.api.traffic import RequestContext
from baton.sampling import Logprobs

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_encode = msgspec.json.Encoder().encode


def event(body: Json) -> bytes:
    return b"data: %b\n\n" % _encode(body)


def error_body(failure: Failure) -> Json:
    return {"error": {"message": failure.message, "type": failure.type, "param": failure.field, "code": failure.code}}


class Shape(ABC):
    """Reads the options that concern only the layout, and leaves the rest to the text layer."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    whole_field: str  # where a choice has its content
    chunk_field: str
    reply: Reply

    def __init__(self, request: Fields, service: TextService) -> None:
        self.stream: bool = request.take("stream", bool, False)
        stream_options = request.section("stream_options")
        self._usage_chunk = stream_options.take("include_usage", bool, False)
        self._usage_in_every_chunk = stream_options.take("continuous_usage_stats", bool, False)
        stream_options.finish({"include_obfuscation": False})
        self._token_ids = request.take("return_token_ids", bool, False)
        self._names = TokenNames(service.tokenizer, as_ids=request.take("return_tokens_as_token_ids", bool, False))
        self._begun: set[int] = set()
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if self.stream else self.whole_object,
            "created": int(time.time()),
            "model": service.model_name,
        }
        self._content_field = self.chunk_field if self.stream else self.whole_field

    async def read_reply(self, request: Fields, service: TextService, context: RequestContext) -> None:
        self.reply = await self._read_reply(request, service, context)
        self._logprobs_wanted = self.reply.choices[0].generation.sampling.top_logprobs is not None
        self._unfinished = len(self.reply.choices)
        self._frames: list[tuple[bytes, bytes]] = []  # by choice, if only content differs between events but its last
        if self.stream and not (self._logprobs_wanted or self._token_ids or self._usage_in_every_chunk):
            self._frames = [self._frame(choice.index) for choice in self.reply.choices]

    def whole(self, totals: list[Delta]) -> Json:
        choices = [self._choice(total, self._content(total)) for total in totals]
        return {**self._head, "choices": choices, "usage": self._usage(), "baton": self.reply.served}

    def events(self, delta: Delta) -> bytes:
        content = self._content(delta)
        if self._frames and not delta.finish_reason:
            return _encode(content).join(self._frames[delta.index])
        chunks: list[Json] = [{**self._head, "choices": [self._choice(delta, content)]}]
        if self._usage_in_every_chunk:
            chunks[0]["usage"] = self._usage()
        self._unfinished -= delta.finish_reason is not None
        if not self._unfinished:
            if self._usage_chunk:
                chunks.append({**self._head, "choices": [], "usage": self._usage()})
            chunks[-1]["baton"] = self.reply.served
        return b"".join(map(event, chunks))

    def _frame(self, index: int) -> tuple[bytes, bytes]:
        """An event's bytes before and after its content."""
        before, _, after = event({**self._head, "choices": [self._choice(Delta(index), "")]}).rpartition(b'""')
        return before, after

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
    async def _read_reply(self, request: Fields, service: TextService, context: RequestContext) -> Reply: ...

    @abstractmethod
    def _content(self, delta: Delta) -> Json | str: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class CompletionShape(Shape):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    whole_field = chunk_field = "text"

    async def _read_reply(self, request: Fields, service: TextService, context: RequestContext) -> Reply:
        return await service.completion(request, context)

    def _content(self, delta: Delta) -> str:
        return delta.echo.text + delta.text if delta.echo else delta.text

    def _logprobs(self, delta: Delta) -> Json:
        tokens, offsets = delta.tokens, delta.text_offsets or [0] * len(delta.tokens)
        entries: list[Logprobs | None] = [*delta.logprobs]
        if echo := delta.echo:  # nothing predicts a prompt's first token
            tokens, offsets, entries = (
                echo.tokens + tokens,
                echo.text_offsets + offsets,
                [None, *echo.logprobs, *entries],
            )
        return {
            "tokens": [self._names.name(token) for token in tokens],
            "token_logprobs": [entry and max(entry.chosen, _IMPOSSIBLE) for entry in entries],
            "top_logprobs": [entry and self._top(token, entry) for token, entry in zip(tokens, entries, strict=True)],
            "text_offset": offsets,
        }

    def _top(self, token: int, entry: Logprobs) -> Json:
        pairs = zip([*entry.top_ids, token], [*entry.top_values, entry.chosen], strict=True)
        return {self._names.name(candidate): max(value, _IMPOSSIBLE) for candidate, value in pairs}


class ChatShape(Shape):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    whole_field = "message"
    chunk_field = "delta"

    async def _read_reply(self, request: Fields, service: TextService, context: RequestContext) -> Reply:
        return await service.chat(request, context)

    def _content(self, delta: Delta) -> Json:
        message: Json = {"content": delta.text}
        if delta.index not in self._begun:
            self._begun.add(delta.index)
            message["role"] = "assistant"
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["content"] = delta.text or None
            message["tool_calls"] = [
                {
                    **({"index": rank} if self.stream else {}),
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
                }
                for rank, call in delta.tool_calls
            ]
        return message

    def _logprobs(self, delta: Delta) -> Json:
        content = [
            self._candidate(token, entry.chosen)
            | {"top_logprobs": list(map(self._candidate, entry.top_ids, entry.top_values))}
            for token, entry in zip(delta.tokens, delta.logprobs, strict=True)
        ]
        return {"content": content}

    def _candidate(self, token: int, logprob: float) -> Json:
        names = self._names
        return {"token": names.name(token), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(names.bytes_of(token))}
