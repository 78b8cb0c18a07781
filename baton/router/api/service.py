"""What every API shares: it tokenises a request that has been read, compiles its grammar and sets up its reply."""

import asyncio
import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath

from msgspec import Struct
from msgspec.structs import replace

from baton.chat.constraints import Constraints
from baton.chat.conversation import ReplyForm
from baton.chat.detokenizer import Detokenizer
from baton.chat.grammar_check import GrammarChecker
from baton.chat.lark import GrammarError
from baton.chat.loading import ModelText
from baton.chat.reply_parser import ReplyParser
from baton.config.schema import Config
from baton.errors import RequestError
from baton.router.api.chat_request import ChatBuilder, ChatRequest
from baton.router.api.choice import Choice, PlainChat
from baton.router.api.failures import UnknownModelError
from baton.router.api.fields import Fields
from baton.router.api.image_sources import ImageFetcher
from baton.router.api.limits import MAX_IMAGE_COPIES, MAX_PROMPT_TOKENS
from baton.router.api.options import ModelInfo, Options
from baton.router.api.prompts import Prompt, PromptMaker, counting_limits
from baton.router.api.reply import Reply
from baton.router.api.structured_outputs import OutputFormat
from baton.router.api.traffic import DRAINING, RequestContext, Traffic
from baton.router.generation import Backend, Generation, Limits


class CompletionRequest(Struct):
    prompts: dict[str, str | Sequence[int]]  # by the request field that holds each
    add_special_tokens: bool
    output_format: OutputFormat


class TextService:
    def __init__(self, config: Config, text: ModelText, checker: GrammarChecker, backend: Backend) -> None:
        self.model_name = config.router.model_name or config.model.name
        self.tokenizer = text.tokenizer
        self.backend = backend
        self.traffic = Traffic(config.router.request_timeout_s)
        self.prompts = PromptMaker(text)
        self._text = text
        self._max_top_logprobs = config.router.max_top_logprobs
        self._checker = checker
        self._fetcher = ImageFetcher(config.security.image_hosts)
        # A separate pool bounds the memory that images take, and leaves the default pool to text.
        self._image_threads = ThreadPoolExecutor(4, "images")

    def close(self) -> None:
        self._image_threads.shutdown(cancel_futures=True)
        self._checker.close()

    def trouble(self) -> str | None:
        return DRAINING if self.traffic.draining else self.backend.trouble()

    def check_model(self, name: str | None) -> None:
        if name and name not in (self.model_name, PurePath(self.model_name).name):
            raise UnknownModelError("model", f"this server has only {self.model_name}")

    def begin(self, request: Fields, context: RequestContext) -> ModelInfo:
        """Reads the request's timeout and model. Raises UnavailableError while no worker is ready."""
        context.read_timeout(request)
        self.check_model(request.take("model", str))
        return ModelInfo(self.backend.limits(), self._text.sampling_defaults, self._max_top_logprobs)

    def chat_builder(self) -> ChatBuilder:
        return ChatBuilder(self.prompts.chat_format().part_separator, self._text.image_layout is not None)

    async def complete(self, request: CompletionRequest, options: Options, context: RequestContext) -> Reply:
        limits = self.backend.limits()

        def tokenize() -> list[Prompt]:
            prompts, tokens = [], 0
            for field, given in request.prompts.items():
                prompts.append(self.prompts.plain(given, field, limits, request.add_special_tokens, options.echo))
                tokens += len(prompts[-1].tokens)
                _check_total_tokens(tokens, options)
            return prompts

        prompts = await context.work(tokenize)
        lengths = [_reply_length(prompt, options, limits) for prompt in prompts]
        constraints = request.output_format.constraints
        options = await self._with_grammar(ReplyForm(), constraints, request.output_format.field, options, limits)
        return self._reply(prompts, lengths, options, constraints, context)

    async def chat(self, request: ChatRequest, options: Options, context: RequestContext) -> Reply:
        limits = self.backend.limits()
        if len(request.images) * options.n > MAX_IMAGE_COPIES:
            raise RequestError("n", f"n times the number of images must be at most {MAX_IMAGE_COPIES}")
        prompt = await self._chat_prompt(request, limits, options.cache_salt, context)
        assert prompt.form is not None
        _check_total_tokens(len(prompt.tokens), options)
        length = _reply_length(prompt, options, limits)
        constraints = request.constraints
        if constraints.thinking_budget is not None and constraints.thinking_budget >= length:
            constraints = replace(constraints, thinking_budget=None)  # it cannot be reached, so it needs no grammar
        options = await self._with_grammar(prompt.form, constraints, request.format_field, options, limits)
        return self._reply([prompt], [length], options, constraints, context)

    async def chat_tokens(self, request: ChatRequest, context: RequestContext) -> Sequence[int]:
        """The prompt that `chat` would send, even if it is longer than the context."""
        limits = counting_limits(self.backend.limits())
        return (await self._chat_prompt(request, limits, "", context)).tokens

    async def _chat_prompt(self, chat: ChatRequest, limits: Limits, cache_salt: str, context: RequestContext) -> Prompt:
        prompt, sources = await context.work(lambda: self.prompts.chat(chat, limits, cache_salt))
        if not sources:
            return prompt
        fetched = await self._fetcher.fetch(sources)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(
            self._image_threads, self.prompts.with_images, prompt, sources, fetched, limits
        )

    async def _with_grammar(
        self, form: ReplyForm, constraints: Constraints, format_field: str, options: Options, limits: Limits
    ) -> Options:
        if not constraints.needs_grammar(form):
            return options
        if format_field and not constraints.must_call:
            field = format_field
        elif replace(constraints, thinking_budget=None).needs_grammar(form):
            field = "tools"
        else:
            field = "thinking_token_budget"
        # These options bar the end of the reply, which may be all that the grammar allows.
        for name, used in ("ignore_eos", options.ignore_eos), ("min_tokens", options.sampling.min_tokens):
            if used:
                raise RequestError(name, f"cannot be used when {field} constrains the reply")
        try:
            grammar, limit = await self._checker.grammar(form, constraints, limits.vocab_size)
        except GrammarError as error:
            raise RequestError(field, str(error)) from None
        sampling = replace(options.sampling, grammar=grammar, grammar_id=secrets.randbits(63), reasoning_limit=limit)
        return replace(options, sampling=sampling)

    def _reply(
        self,
        prompts: list[Prompt],
        lengths: list[int],
        options: Options,
        constraints: Constraints,
        context: RequestContext,
    ) -> Reply:
        choices: list[Choice] = []
        for prompt, length in zip(prompts, lengths, strict=True):
            seed = secrets.randbits(63) if options.seed is None else options.seed
            for rank in range(options.n):
                generation = Generation(
                    prompt.tokens,
                    options.choice_sampling(length, seed, rank, self._text.eos_token_ids),
                    options.cache_salt,
                    prompt.images,
                    context.request_id,
                    context.traceparent,
                    priority=options.priority,
                    open_ended=length != options.max_tokens.count,
                )
                detokenizer, parser = self._detokenizer(prompt, options), _parser(prompt.form, constraints)
                choices.append(Choice(len(choices), generation, detokenizer, parser, prompt.echo, not length))
        return Reply(self.backend, choices, options.n)

    def _detokenizer(self, prompt: Prompt, options: Options) -> Detokenizer | None:
        tokenizer = self.prompts.tokenizer_for("stop") if options.stop else self.tokenizer
        if tokenizer is None:
            return None
        markers = (prompt.form or ReplyForm()).markers
        bytes_of = tokenizer.reply_bytes(markers) if options.skip_special_tokens else tokenizer.bytes_of
        return Detokenizer(bytes_of, options.stop, options.sampling.min_tokens)


def _parser(form: ReplyForm | None, constraints: Constraints) -> ReplyParser | PlainChat | None:
    if form is None:
        return None
    return ReplyParser(form, constraints) if form.has_markup else PlainChat()


def _reply_length(prompt: Prompt, options: Options, limits: Limits) -> int:
    length = options.max_tokens.fit(len(prompt.tokens), prompt.field, limits.max_length)
    if options.sampling.min_tokens > length:
        raise RequestError("min_tokens", f"is more than the reply's limit of {length} tokens")
    return length


def _check_total_tokens(prompt_tokens: int, options: Options) -> None:
    if options.n * prompt_tokens > MAX_PROMPT_TOKENS:
        raise RequestError("n", f"n times the prompts' tokens must be at most {MAX_PROMPT_TOKENS}")
