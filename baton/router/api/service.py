"""The text layer behind both doors: checks a request, tokenises it and sets up its reply."""

import asyncio
import secrets
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, TypeVar

from baton.chat.conversation import ChatFormat, Conversation, ReplyParser
from baton.chat.detokenizer import Detokenizer
from baton.chat.loading import ModelText
from baton.chat.tokenizer import Tokenizer
from baton.config.schema import Config
from baton.errors import RequestError, UnavailableError
from baton.router.api.chat_input import read_conversation
from baton.router.api.choice import Choice
from baton.router.api.failures import UnknownModelError
from baton.router.api.fields import Fields
from baton.router.api.limits import MAX_CHOICES
from baton.router.api.options import NEUTRAL, Options, check_token_ids, read_options
from baton.router.api.reply import Reply
from baton.router.generation import Backend, Generation, Limits

T = TypeVar("T")

_COMPLETION_TOKENS = 16  # OpenAI's default
_INLINE_BYTES = 2048  # about a millisecond of tokenising


async def prepare(work: Callable[[], T], request_bytes: int) -> T:
    """Do the work of reading a request, in a thread if it is long enough to hold up other streams."""
    return work() if request_bytes <= _INLINE_BYTES else await asyncio.to_thread(work)


class TextService:
    """Each method reads the fields that the door has left, and refuses any that remain."""

    def __init__(self, config: Config, text: ModelText, backend: Backend) -> None:
        self.model_name = config.model.name
        self.tokenizer = text.tokenizer
        self.backend = backend
        self._text = text
        self._max_top_logprobs = config.router.max_top_logprobs

    def is_ready(self) -> bool:
        try:
            self.backend.limits()
        except UnavailableError:
            return False
        return True

    def check_model(self, name: str | None) -> None:
        if name and name not in (self.model_name, PurePath(self.model_name).name):
            raise UnknownModelError("model", f"this server has only {self.model_name}")

    def completion(self, request: Fields) -> Reply:
        limits = self._begin(request)
        options = read_options(request, limits, self._max_top_logprobs, chat=False)
        given = request.require("prompt", str | list)
        add_special_tokens = request.take("add_special_tokens", bool, True)
        request.finish(NEUTRAL)
        several = isinstance(given, list) and bool(given) and isinstance(given[0], str | list)
        if several and len(given) * options.n > MAX_CHOICES:
            raise RequestError("prompt", f"n times the number of prompts must be at most {MAX_CHOICES}")
        named = {f"prompt[{index}]": prompt for index, prompt in enumerate(given)} if several else {"prompt": given}
        choices: list[Choice] = []
        for field in named:
            prompt = Fields({field: named[field]}).require(field, str | list[int])
            if isinstance(prompt, str):
                prompt = self._encode_text(prompt, field, limits, add_special_tokens)
            for generation in self._generations(prompt, field, options, limits, _COMPLETION_TOKENS):
                choices.append(self._choice(len(choices), generation, options, None))
        return Reply(self.backend, choices, options.n)

    def chat(self, request: Fields) -> Reply:
        limits = self._begin(request)
        options = read_options(request, limits, self._max_top_logprobs, chat=True)
        chat_format, conversation, prompt = self._encode_chat(request, limits)
        choices = [
            self._choice(index, generation, options, chat_format.reply_parser(conversation))
            for index, generation in enumerate(
                self._generations(prompt, "messages", options, limits, limits.max_length)
            )
        ]
        return Reply(self.backend, choices, options.n)

    def tokenize(self, request: Fields) -> dict[str, Any]:
        limits = self._begin(request)
        if "messages" in request:
            _, _, tokens = self._encode_chat(request, limits)
        else:
            text, add_special_tokens = request.require("prompt", str), request.take("add_special_tokens", bool, True)
            request.finish()
            tokens = self._encode_text(text, "prompt", limits, add_special_tokens)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": limits.max_length}

    def detokenize(self, request: Fields) -> dict[str, Any]:
        limits = self._begin(request)
        tokens = request.require("tokens", list[int])
        request.finish()
        check_token_ids(tokens, limits, "tokens")
        return {"prompt": self._tokenizer_for("tokens").decode(tokens)}

    def _begin(self, request: Fields) -> Limits:
        self.check_model(request.take("model", str))
        return self.backend.limits()

    def _tokenizer_for(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(field, "this model has no tokenizer.json, so it takes and gives only token ids")
        return self.tokenizer

    def _check_text_length(self, text: str, field: str, limits: Limits) -> None:
        """Spares tokenising what could not fit even as the vocabulary's longest token, repeated."""
        if len(text) > limits.max_length * self._tokenizer_for(field).longest_token:
            problem = f"{len(text)} characters cannot fit the maximum context length of {limits.max_length} tokens"
            raise RequestError(field, problem)

    def _encode_text(self, text: str, field: str, limits: Limits, add_special_tokens: bool) -> list[int]:
        self._check_text_length(text, field, limits)
        return self._tokenizer_for(field).encode(text, add_special_tokens=add_special_tokens)

    def _encode_chat(self, request: Fields, limits: Limits) -> tuple[ChatFormat, Conversation, list[int]]:
        self._tokenizer_for("messages")
        chat_format = self._text.chat_format
        if chat_format is None:
            raise RequestError("messages", "this model has no chat template; send a prompt to /v1/completions")
        conversation = read_conversation(request, chat_format.part_separator)
        request.finish(NEUTRAL | {"add_special_tokens": False})
        rendered = chat_format.render(conversation)
        self._check_text_length(chat_format.encoder.unshield(rendered), "messages", limits)
        return chat_format, conversation, chat_format.encoder.encode(rendered)

    def _generations(
        self, prompt: list[int], field: str, options: Options, limits: Limits, default_max_tokens: int
    ) -> list[Generation]:
        room = limits.max_length - len(prompt)
        context = f"the maximum context length is {limits.max_length} tokens and the prompt has {len(prompt)}"
        if not prompt:
            raise RequestError(field, "is empty")
        if room < 1:
            raise RequestError(field, f"{context}, which leaves no room for a reply")
        if options.max_tokens and options.max_tokens > room:
            raise RequestError(options.max_tokens_field, f"{context}, which leaves room for {room}")
        check_token_ids(prompt, limits, field)
        max_tokens = options.max_tokens or min(default_max_tokens, room)
        seed = secrets.randbits(63) if options.seed is None else options.seed
        return [
            Generation(prompt, options.sampling(max_tokens, seed, choice, self._text.eos_token_ids), options.cache_salt)
            for choice in range(options.n)
        ]

    def _choice(self, index: int, generation: Generation, options: Options, parser: ReplyParser | None) -> Choice:
        tokenizer = self._tokenizer_for("stop") if options.stop else self.tokenizer
        detokenizer = Detokenizer(tokenizer.reply_bytes_of, options.stop) if tokenizer else None
        return Choice(index, generation, detokenizer, parser)
