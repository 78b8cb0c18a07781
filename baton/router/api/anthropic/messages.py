"""The /v1/messages endpoint and its count_tokens."""

import secrets
from typing import Annotated

from msgspec import Meta, Raw

from baton.chat.events import CallArguments, CallEnd, CallStart, ContentText, Event, ReasoningText
from baton.router.api.anthropic.errors import error_body
from baton.router.api.anthropic.messages_input import read_messages_chat
from baton.router.api.chat_request import ChatRequest
from baton.router.api.choice import Delta
from baton.router.api.endpoint import Endpoint, Json, encode, frame_of, named_event
from baton.router.api.failures import Failure
from baton.router.api.fields import Fields
from baton.router.api.options import MaxTokens, ModelInfo, Options, read_options
from baton.router.api.service import TextService
from baton.router.api.tools import new_call_id
from baton.router.api.traffic import RequestContext
from baton.router.api.unsupported import UNSUPPORTED

# Clients drop a thinking block that has no signature. Baton does not check the one that comes back.
_SIGNATURE = "YmF0b24="
# By the type of the events that fill a block: its deltas' type, and their field for text.
_DELTAS: dict[type[Event], tuple[str, str]] = {
    ContentText: ("text_delta", "text"),
    ReasoningText: ("thinking_delta", "thinking"),
    CallArguments: ("input_json_delta", "partial_json"),
}
_MaxTokens = Annotated[int, Meta(ge=1)]


async def count_tokens(request: Fields, service: TextService, context: RequestContext) -> Json:
    model = service.begin(request, context)
    chat, _ = await context.work(lambda: _read(request, request.take("max_tokens", _MaxTokens), service, model))
    return {"input_tokens": len(await service.chat_tokens(chat, context))}


def _read(
    request: Fields, max_tokens: int | None, service: TextService, model: ModelInfo
) -> tuple[ChatRequest, Options]:
    options = read_options(request, model, MaxTokens(max_tokens), "stop_sequences")
    chat = read_messages_chat(request, service.chat_builder())
    request.finish(UNSUPPORTED)
    return chat, options


class Messages(Endpoint):
    async def start(self, request: Fields) -> None:
        service, context = self.service, self.context
        self.stream = request.take("stream", bool, False)
        model = service.begin(request, context)
        max_tokens = request.require("max_tokens", _MaxTokens)
        chat, options = await context.work(lambda: _read(request, max_tokens, service, model))
        self.reply = await service.chat(chat, options, context)
        self._begun = False
        self._finish_reason: str | None = None
        self._block_index = -1
        self._open_type: type[Event] | None = None  # of the events that add text to the open block
        self._frame = (b"", b"")  # the bytes before and after the text in each of the open block's deltas

    def whole(self, totals: list[Delta]) -> Json:
        self._finish_reason = totals[0].finish_reason
        content: list[Json] = []
        for event in totals[0].events:
            if isinstance(event, CallArguments):
                content[-1]["input"] = Raw(event.text)
            elif not isinstance(event, CallEnd):
                content.append(_block(event, whole=True))
            elif not event.complete:
                content[-1]["input"] = {}  # it must be an object, and part of a command is not safe to run
        return self._message(content) | self._stop() | {"baton": self.reply.served}

    def events(self, delta: Delta) -> bytes:
        data = b""
        if not self._begun:
            self._begun = True
            data = named_event({"type": "message_start", "message": self._message([])})
        for event in delta.events:
            if isinstance(event, CallEnd):
                data += self._close_block()
            elif isinstance(event, CallStart):
                data += self._open_block(event, CallArguments)
            else:
                if type(event) is not self._open_type:
                    data += self._open_block(event, type(event))
                data += encode(event.text).join(self._frame)
        self._finish_reason = delta.finish_reason
        return data

    def last_events(self) -> bytes:
        ending = {"type": "message_delta", "delta": self._stop(), "usage": self._usage(), "baton": self.reply.served}
        return self._close_block() + named_event(ending) + named_event({"type": "message_stop"})

    def failure_events(self, failure: Failure) -> bytes:
        return named_event(error_body(failure, self.context.request_id))

    def _open_block(self, event: Event, text_type: type[Event]) -> bytes:
        closing = self._close_block()
        self._block_index += 1
        self._open_type = text_type
        self._frame = frame_of(self._block_delta(*_DELTAS[text_type], ""))
        start = {"type": "content_block_start", "index": self._block_index, "content_block": _block(event, whole=False)}
        return closing + named_event(start)

    def _close_block(self) -> bytes:
        if self._open_type is None:
            return b""
        is_thinking, self._open_type = self._open_type is ReasoningText, None
        signature = self._block_delta("signature_delta", "signature", _SIGNATURE) if is_thinking else b""
        return signature + named_event({"type": "content_block_stop", "index": self._block_index})

    def _block_delta(self, kind: str, field: str, text: str) -> bytes:
        delta = {"type": kind, field: text}
        return named_event({"type": "content_block_delta", "index": self._block_index, "delta": delta})

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": self.service.model_name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        if self._finish_reason != "stop":
            return {
                "stop_reason": "max_tokens" if self._finish_reason == "length" else "tool_use",
                "stop_sequence": None,
            }
        stop_string = self.reply.choices[0].stop_string
        return {"stop_reason": "stop_sequence" if stop_string else "end_turn", "stop_sequence": stop_string or None}

    def _usage(self) -> Json:
        """The three counts of input tokens add up to the prompt."""
        usage = self.reply.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self.reply.reasoning_tokens()},
        }


def _block(event: Event, whole: bool) -> Json:
    """The block that `event` begins. In a stream it starts empty."""
    if isinstance(event, CallStart):
        return {"type": "tool_use", "id": new_call_id("toolu"), "name": event.name, "input": {}}
    if isinstance(event, ReasoningText):
        return {"type": "thinking", "thinking": event.text if whole else "", "signature": _SIGNATURE if whole else ""}
    assert isinstance(event, ContentText)
    return {"type": "text", "text": event.text if whole else ""}
