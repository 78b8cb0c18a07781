"""The /v1/responses endpoint. It is stateless: every request carries its whole conversation."""

import secrets
import time
from typing import Annotated, Any

from msgspec import Meta, Raw

from baton.errors import RequestError
from baton.router.api.chat_request import ChatRequest
from baton.router.api.choice import Delta
from baton.router.api.endpoint import Endpoint, Json, encode
from baton.router.api.failures import ContextOverflowError, Failure
from baton.router.api.fields import Fields
from baton.router.api.openai.responses_input import read_responses_chat
from baton.router.api.openai.responses_output import OutputWriter
from baton.router.api.openai.responses_tools import Toolbox
from baton.router.api.options import MaxTokens, ModelInfo, Options, read_options
from baton.router.api.unsupported import UNSUPPORTED

# The request's fields that a response repeats, with their defaults.
_REPEATED: dict[str, Any] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
_STATE = ("previous_response_id", "conversation")
_ERROR_CODES = {429: "rate_limit_exceeded", 400: "invalid_prompt"}  # by HTTP status; all others are server_error


class Responses(Endpoint):
    async def start(self, request: Fields) -> None:
        self.stream = request.take("stream", bool, False)
        toolbox = Toolbox()
        self._output = OutputWriter(toolbox)
        self._begun = False
        self._status = "in_progress"
        model = self.service.begin(request, self.context)
        chat, options = await self.context.work(lambda: self._read(request, model, toolbox))
        self.reply = await self.service.chat(chat, options, self.context)

    def whole(self, totals: list[Delta]) -> Json:
        self.events(totals[0])
        return self._final_response()

    def events(self, delta: Delta) -> bytes:
        data = b"" if self._begun else self._first_events()
        for event in delta.events:
            data += self._output.write(event)
        if delta.finish_reason:
            self._status = "incomplete" if delta.finish_reason == "length" else "completed"
            data += self._output.close_item(self._status)
        return data

    def last_events(self) -> bytes:
        return self._output.event(self._status, response=self._final_response())

    def failure_events(self, failure: Failure) -> bytes:
        data = b"" if self._begun else self._first_events()
        self._output.abandon_item()
        code = failure.code if failure.overflow else _ERROR_CODES.get(failure.http_status, "server_error")
        self._status = "failed"
        response = self._response(error={"code": code, "message": failure.message})
        return data + self._output.event("failed", response=response)

    def reports_in_stream(self, error: Exception) -> bool:
        """Codex compacts its history only when an overflow comes as `response.failed`."""
        return self.stream and isinstance(error, ContextOverflowError)

    def _read(self, request: Fields, model: ModelInfo, toolbox: Toolbox) -> tuple[ChatRequest, Options]:
        for name in _STATE:
            if name in request:
                raise RequestError(name, "is not supported: nothing is stored, so send the whole conversation as input")
        if "message.output_text.logprobs" in request.take("include", list[str], []):
            raise RequestError("include", "log-probabilities are only given by completions and chat completions")
        request.take("max_tool_calls", int)  # it limits only hosted tools
        request.section("stream_options").finish()
        if request.section("prompt_cache_options").take("prewarm", bool):
            raise RequestError("prompt_cache_options.prewarm", "is not supported; set max_output_tokens to 1 instead")
        repeated = {name: Raw(encode(request.peek(name, default))) for name, default in _REPEATED.items()}
        max_tokens = MaxTokens(request.take("max_output_tokens", Annotated[int, Meta(ge=1)]), "max_output_tokens")
        options = read_options(request, model, max_tokens)
        chat = read_responses_chat(request, self.service.chat_builder(), toolbox)
        request.finish(UNSUPPORTED)
        self._head: Json = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.service.model_name,
            "temperature": options.sampling.temperature,
            "top_p": options.sampling.top_p,
            "store": False,
            "truncation": "disabled",
            **repeated,
        }
        return chat, options

    def _first_events(self) -> bytes:
        self._begun = True
        response = self._response()
        return self._output.event("created", response=response) + self._output.event("in_progress", response=response)

    def _response(self, **fields: object) -> Json:
        state = {"status": self._status, "output": self._output.items}
        return {**self._head, **state, "error": None, "incomplete_details": None, "usage": None, **fields}

    def _final_response(self) -> Json:
        usage = self.reply.usage()
        return self._response(
            completed_at=int(time.time()) if self._status == "completed" else None,
            incomplete_details={"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            usage={
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reply.reasoning_tokens()},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            baton=self.reply.served,
        )
