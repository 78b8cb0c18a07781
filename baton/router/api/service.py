"""The text layer behind both servers: checks a request, tokenises it and sets up its reply."""

import asyncio
import secrets
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Any

from baton.chat.constraints import Constraints
from baton.chat.conversation import ReplyForm
from baton.chat.detokenizer import Detokenizer
from baton.chat.grammar_check import GrammarChecker
from baton.chat.lark import GrammarError
from baton.chat.loading import ModelText
from baton.chat.reply_parser import ReplyParser
from baton.config.schema import Config
from baton.errors import RequestError
from baton.router.api.chat_input import ChatInput, read_chat
from baton.router.api.choice import Choice
from baton.router.api.demands import read_response_format
from baton.router.api.failures import UnknownModelError
from baton.router.api.fields import Fields
from baton.router.api.image_sources import ImageFetcher
from baton.router.api.limits import MAX_CHOICES, MAX_IMAGE_COPIES, MAX_PROMPT_TOKENS
from baton.router.api.options import NEUTRAL, Options, read_options
from baton.router.api.prompts import Prompt, PromptMaker
from baton.router.api.reply import Reply
from baton.router.api.token_ids import check_token_ids, take_token_ids
from baton.router.api.traffic import DRAINING, RequestContext, Traffic
from baton.router.generation import Backend, Generation, Limits

_COMPLETION_TOKENS = 16  # OpenAI's default


class TextService:
    """Each method reads the fields that the server has left, and refuses any that remain."""

    def __init__(self, config: Config, text: ModelText, checker: GrammarChecker, backend: Backend) -> None:
        self.model_name = config.router.model_name or config.model.name
        self.tokenizer = text.tokenizer
        self.backend = backend
        self.traffic = Traffic(config.router.request_timeout_s)
        self._eos_token_ids = text.eos_token_ids
        self._max_top_logprobs = config.router.max_top_logprobs
        self._prompts = PromptMaker(text)
        self._checker = checker
        self._fetcher = ImageFetcher(config.security.image_hosts)
        # Threads of their own bound the memory that these take, and leave the shared ones to text.
        self._image_threads = ThreadPoolExecutor(4, "images")
        self._grammar_thread = ThreadPoolExecutor(1, "grammars")

    def close(self) -> None:
        self._image_threads.shutdown(cancel_futures=True)
        self._grammar_thread.shutdown(cancel_futures=True)
        self._checker.close()

    def trouble(self) -> str | None:
        return DRAINING if self.traffic.draining else self.backend.trouble()

    def check_model(self, name: str | None) -> None:
        if name and name not in (self.model_name, PurePath(self.model_name).name):
            raise UnknownModelError("model", f"this server has only {self.model_name}")

    async def completion(self, request: Fields, context: RequestContext) -> Reply:
        limits = self._begin(request, context)
        options = read_options(request, limits, self._max_top_logprobs, chat=False)
        demands = Constraints(schema=read_response_format(request))
        prompts = await context.work(lambda: self._read_prompts(request, options, limits))
        grammar = await self._grammar(ReplyForm(), demands, options, limits)
        return self._reply(prompts, options, grammar, limits, _COMPLETION_TOKENS, context)

    async def chat(self, request: Fields, context: RequestContext) -> Reply:
        limits = self._begin(request, context)
        options = read_options(request, limits, self._max_top_logprobs, chat=True)
        chat = await context.work(lambda: self._read_chat(request))
        if len(chat.images) * options.n > MAX_IMAGE_COPIES:
            raise RequestError("n", f"n times the number of images must be at most {MAX_IMAGE_COPIES}")
        prompt = await self._chat_prompt(chat, limits, context)
        grammar = await self._grammar(prompt.form, chat.demands, options, limits)
        return self._reply([prompt], options, grammar, limits, limits.max_length, context)

    async def tokenize(self, request: Fields, context: RequestContext) -> dict[str, Any]:
        limits = self._begin(request, context)
        if "messages" in request:
            prompt = await self._chat_prompt(await context.work(lambda: self._read_chat(request)), limits, context)
        else:
            text, add_special_tokens = request.require("prompt", str), request.take("add_special_tokens", bool, True)
            request.finish()
            prompt = await context.work(lambda: self._prompts.plain(text, "prompt", limits, add_special_tokens))
        return {"tokens": list(prompt.tokens), "count": len(prompt.tokens), "max_model_len": limits.max_length}

    async def detokenize(self, request: Fields, context: RequestContext) -> dict[str, Any]:
        limits = self._begin(request, context)

        def decode() -> str:
            tokens = take_token_ids(request, "tokens")
            if len(tokens) > limits.max_length:
                raise RequestError("tokens", f"are more than the maximum context length of {limits.max_length}")
            request.finish()
            check_token_ids(tokens, limits, "tokens")
            return self._prompts.tokenizer_for("tokens").decode(list(tokens))

        return {"prompt": await context.work(decode)}

    def _begin(self, request: Fields, context: RequestContext) -> Limits:
        context.read_timeout(request)
        self.check_model(request.take("model", str))
        return self.backend.limits()

    def _read_prompts(self, request: Fields, options: Options, limits: Limits) -> list[Prompt]:
        given = request.require("prompt", object)
        add_special_tokens = request.take("add_special_tokens", bool, True)
        request.finish(NEUTRAL)
        several = isinstance(given, list) and bool(given) and isinstance(given[0], str | list | array)
        if several and len(given) * options.n > MAX_CHOICES:
            raise RequestError("prompt", f"n times the number of prompts must be at most {MAX_CHOICES}")
        named = {f"prompt[{index}]": prompt for index, prompt in enumerate(given)} if several else {"prompt": given}
        items = Fields(named)
        prompts = []
        for field, item in named.items():
            text_or_ids = item if isinstance(item, str) else take_token_ids(items, field)
            prompts.append(self._prompts.plain(text_or_ids, field, limits, add_special_tokens, options.echo))
        return prompts

    def _read_chat(self, request: Fields) -> ChatInput:
        chat = read_chat(request, self._prompts.chat_format().part_separator)
        request.finish(NEUTRAL | {"add_special_tokens": False, "echo": False})
        return chat

    async def _chat_prompt(self, chat: ChatInput, limits: Limits, context: RequestContext) -> Prompt:
        prompt, sources = await context.work(lambda: self._prompts.chat(chat.conversation, chat.images, limits))
        if not sources:
            return prompt
        fetched = await self._fetcher.fetch(sources)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(
            self._image_threads, self._prompts.with_images, prompt, sources, fetched, limits
        )

    async def _grammar(self, form: ReplyForm, demands: Constraints, options: Options, limits: Limits) -> str:
        if demands.schema is not None and not demands.must_call:
            field = "response_format"
        elif form.syntax and demands.binds_calls:
            field = "tools"
        else:
            return ""
        # Both can bar the end of the reply when the grammar allows nothing else.
        for name, used in ("ignore_eos", options.ignore_eos), ("min_tokens", options.sampling.min_tokens):
            if used:
                raise RequestError(name, f"cannot be used when {field} constrains the reply")

        def checked_grammar() -> str:
            return self._checker.grammar(form, demands, limits.vocab_size)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._grammar_thread, checked_grammar)
        except GrammarError as error:
            raise RequestError(field, str(error)) from None

    def _reply(
        self,
        prompts: list[Prompt],
        options: Options,
        grammar: str,
        limits: Limits,
        default_tokens: int,
        context: RequestContext,
    ) -> Reply:
        if options.n * sum(len(prompt.tokens) for prompt in prompts) > MAX_PROMPT_TOKENS:
            raise RequestError("n", f"n times the prompts' tokens must be at most {MAX_PROMPT_TOKENS}")
        tokenizer = self._prompts.tokenizer_for("stop") if options.stop else self.tokenizer
        choices: list[Choice] = []
        for prompt in prompts:
            max_tokens = options.reply_length(len(prompt.tokens), prompt.field, limits, default_tokens)
            seed = secrets.randbits(63) if options.seed is None else options.seed
            has_structure = prompt.form.reasoning != "none" or prompt.form.syntax is not None
            for rank in range(options.n):
                sampling = options.choice_sampling(max_tokens, seed, rank, self._eos_token_ids, grammar)
                generation = Generation(
                    prompt.tokens, sampling, options.cache_salt, prompt.images, context.request_id, context.traceparent
                )
                detokenizer = (
                    Detokenizer(tokenizer.reply_bytes(prompt.form.markers), options.stop, sampling.min_tokens)
                    if tokenizer
                    else None
                )
                parser = ReplyParser(prompt.form) if has_structure else None
                choices.append(Choice(len(choices), generation, detokenizer, parser, prompt.echo, not max_tokens))
        return Reply(self.backend, choices, options.n)
