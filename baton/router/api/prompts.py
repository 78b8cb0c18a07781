"""Turns a request's text, token ids or chat into a checked prompt."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from baton.chat.conversation import ChatFormat, ReplyForm
from baton.chat.detokenizer import Detokenizer
from baton.chat.image_layout import place_images
from baton.chat.loading import ModelText
from baton.chat.pictures import Picture
from baton.chat.tokenizer import Tokenizer, TooManyTokensError
from baton.errors import RequestError
from baton.images import Image
from baton.router.api.chat_request import ChatRequest
from baton.router.api.choice import Echo
from baton.router.api.failures import ContextOverflowError
from baton.router.api.image_sources import ImageSource, read_data_url
from baton.router.api.limits import MAX_PROMPT_CHARACTERS, MAX_TOTAL_PIXELS, MIN_COUNTED_TOKENS
from baton.router.api.token_ids import check_token_ids
from baton.router.generation import Limits, compact


class Prompt(Struct):
    field: str
    tokens: Sequence[int]
    images: tuple[Image, ...] = ()
    form: ReplyForm | None = None  # of the reply to a chat
    echo: Echo | None = None


def counting_limits(limits: Limits) -> Limits:
    """For counting tokens. Agents count a file to learn whether it fits, so the context is not the limit."""
    return replace(limits, max_length=max(limits.max_length, MIN_COUNTED_TOKENS // 2))


class PromptMaker:
    """Tokenising stops once a text is far over `limits.max_length`. The caller checks the exact length."""

    def __init__(self, text: ModelText) -> None:
        self._text = text

    def tokenizer_for(self, field: str) -> Tokenizer:
        if self._text.tokenizer is None:
            raise RequestError(field, "this model has no tokenizer.json, so it takes and gives only token ids")
        return self._text.tokenizer

    def chat_format(self) -> ChatFormat:
        self.tokenizer_for("messages")
        if self._text.chat_format is None:
            raise RequestError("messages", "this model has no chat template; send a prompt to /v1/completions")
        return self._text.chat_format

    def plain(
        self, given: str | Sequence[int], field: str, limits: Limits, add_special_tokens: bool, echo: bool = False
    ) -> Prompt:
        if not isinstance(given, str):
            if len(given) >= limits.max_length:
                raise ContextOverflowError(field, len(given), limits.max_length)
            check_token_ids(given, limits, field)
            return Prompt(field, compact(given), echo=self._echo_of_tokens(list(given)) if echo else None)
        _check_characters(given, field)
        tokenizer = self.tokenizer_for(field)
        with _token_limit(field, limits) as limit:
            tokens = tokenizer.encode_prompt(given, add_special_tokens=add_special_tokens, limit=limit)
        check_token_ids(tokens, limits, field)
        prompt = Prompt(field, tokens)
        if echo:
            prompt.echo = Echo(list(tokens), given, tokenizer.offsets(given, add_special_tokens=add_special_tokens))
        return prompt

    def chat(self, chat: ChatRequest, limits: Limits, cache_salt: str) -> tuple[Prompt, list[ImageSource]]:
        """The prompt with a placeholder for each image, and the images in the order of their placeholders."""
        chat_format, layout, sources = self.chat_format(), self._text.image_layout, chat.images
        with _token_limit(chat.field, limits) as limit:
            rendered = chat_format.render(chat.conversation, limit)
            _check_characters(rendered, chat.field)
            if layout and sources:
                rendered, order = place_images(rendered, layout.placeholder)
                sources = [sources[index] for index in order]
            tokens = chat_format.encoder.encode(rendered, limit=limit, salt=cache_salt)
        check_token_ids(tokens, limits, chat.field)
        with_loaded_tools = replace(chat.conversation, tools=chat.conversation.tools + chat.loaded_tools)
        return Prompt(chat.field, tokens, form=chat_format.reply_form(with_loaded_tools, rendered)), sources

    def with_images(
        self, prompt: Prompt, sources: list[ImageSource], fetched: dict[ImageSource, bytes], limits: Limits
    ) -> Prompt:
        layout = self._text.image_layout
        assert layout is not None
        pictures = [Picture(read_data_url(each) if each.is_inline else fetched[each], each.field) for each in sources]
        for source, pixels in zip(sources, accumulate(picture.pixels for picture in pictures), strict=True):
            if pixels > MAX_TOTAL_PIXELS:
                raise RequestError(source.field, f"the images are over the limit of {MAX_TOTAL_PIXELS:,} pixels in all")
        tokens: list[int] = []
        images, done = [], 0
        for source, picture in zip(sources, pictures, strict=True):
            placeholder_at = prompt.tokens.index(layout.placeholder_id, done)
            tokens += prompt.tokens[done:placeholder_at]
            done = placeholder_at + 1
            image, block = picture.prepare(layout, len(tokens))
            images.append(image)
            tokens += block
            if len(tokens) > limits.max_length:
                raise ContextOverflowError(source.field, len(tokens) + len(prompt.tokens) - done, limits.max_length)
        return Prompt(prompt.field, compact([*tokens, *prompt.tokens[done:]]), tuple(images), prompt.form)

    def _echo_of_tokens(self, tokens: list[int]) -> Echo:
        if self._text.tokenizer is None:
            return Echo(tokens, "", [0] * len(tokens))
        detokenizer, pieces, offsets = Detokenizer(self._text.tokenizer.bytes_of), [], []
        for token in tokens:
            offsets.append(detokenizer.characters)
            pieces.append(detokenizer.push(token))
        return Echo(tokens, "".join(pieces) + detokenizer.flush(), offsets)


def _check_characters(text: str, field: str) -> None:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise RequestError(field, f"has {len(text):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}")


@contextmanager
def _token_limit(field: str, limits: Limits) -> Iterator[int]:
    """Agents trim their history by the excess that an error reports, so up to twice the context it is exact."""
    try:
        yield 2 * limits.max_length
    except TooManyTokensError as error:
        raise ContextOverflowError(field, error.tokens, limits.max_length) from None
