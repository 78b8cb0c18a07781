"""Reads a request for a completion or a chat completion, and starts its reply. gRPC's requests come here too."""

from array import array
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from baton.errors import RequestError
from baton.router.api.chat_request import ChatRequest
from baton.router.api.fields import Fields
from baton.router.api.limits import MAX_CHOICES
from baton.router.api.openai.chat_input import read_chat, read_response_format
from baton.router.api.options import Count, MaxTokens, ModelInfo, Options, read_options
from baton.router.api.reply import Reply
from baton.router.api.service import CompletionRequest, TextService
from baton.router.api.token_ids import take_token_ids
from baton.router.api.traffic import RequestContext
from baton.router.api.unsupported import UNSUPPORTED

_COMPLETION_TOKENS = 16  # OpenAI's default


async def start_completion(request: Fields, service: TextService, context: RequestContext) -> Reply:
    model = service.begin(request, context)

    def read() -> tuple[CompletionRequest, Options]:
        echo = request.take("echo", bool, False)
        max_tokens = _read_max_tokens(request, _COMPLETION_TOKENS, echo)
        options = _read_options(request, model, max_tokens, _read_top_logprobs(request, "logprobs", model), echo)
        completion = _read_completion(request, options.n)
        request.finish(UNSUPPORTED)
        return completion, options

    return await service.complete(*await context.work(read), context)


async def start_chat(request: Fields, service: TextService, context: RequestContext) -> Reply:
    model = service.begin(request, context)

    def read() -> tuple[ChatRequest, Options]:
        top_logprobs = _read_top_logprobs(request, "top_logprobs", model) or 0
        wants_logprobs = request.take("logprobs", bool, False)
        if top_logprobs and not wants_logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        max_tokens = _read_max_tokens(request, None, echo=False)
        options = _read_options(request, model, max_tokens, top_logprobs if wants_logprobs else None, echo=False)
        chat = read_chat(request, service.chat_builder())
        request.finish(UNSUPPORTED)
        return chat, options

    return await service.chat(*await context.work(read), context)


def _read_completion(request: Fields, n: int) -> CompletionRequest:
    given = request.require("prompt", object)
    several = isinstance(given, list) and bool(given) and isinstance(given[0], str | list | array)
    if several and len(given) * n > MAX_CHOICES:
        raise RequestError("prompt", f"n times the number of prompts must be at most {MAX_CHOICES}")
    named = {f"prompt[{index}]": prompt for index, prompt in enumerate(given)} if several else {"prompt": given}
    items = Fields(named)
    return CompletionRequest(
        {field: item if isinstance(item, str) else take_token_ids(items, field) for field, item in named.items()},
        request.take("add_special_tokens", bool, True),
        read_response_format(request),
    )


def _read_options(
    request: Fields, model: ModelInfo, max_tokens: MaxTokens, top_logprobs: int | None, echo: bool
) -> Options:
    options = read_options(request, model, max_tokens)
    sampling = replace(options.sampling, top_logprobs=top_logprobs, prompt_logprobs=top_logprobs if echo else None)
    n = request.take("n", Annotated[int, Meta(ge=1, le=MAX_CHOICES)], 1)
    return replace(options, sampling=sampling, n=n, echo=echo)


def _read_max_tokens(request: Fields, default: int | None, echo: bool) -> MaxTokens:
    given = [(request.take(name, Count), name) for name in ("max_tokens", "max_completion_tokens") if name in request]
    if not given:
        return MaxTokens(default)
    count, field = min(given)
    if count == 0 and not echo:
        raise RequestError(field, "must be at least 1, except with echo")
    return MaxTokens(count, field, clamp=False)


def _read_top_logprobs(request: Fields, field: str, model: ModelInfo) -> int | None:
    count = request.take(field, Count | bool, False)
    if count is True:
        raise RequestError(field, "must be a number of tokens")
    if count > model.max_top_logprobs:
        raise RequestError(field, f"must be at most {model.max_top_logprobs} (router.max_top_logprobs)")
    return None if count is False else min(count, model.limits.vocab_size)
