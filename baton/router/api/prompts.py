"""Turns a request's text, token ids or chat into a checked prompt."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from msgspec import Struct

from baton.chat.conversation import ChatFormat, Conversation, ReplyForm
from baton.chat.detokenizer import Detokenizer
from baton.chat.image_layout import place_images
from baton.chat.loading import ModelText
from baton.chat.pictures import Picture
from baton.chat.tokenizer import Tokenizer, TooManyTokensError
from baton.errors import RequestError
from baton.images import Image
from baton.router.api.choice import Echo
from baton.router.api.image_sources import ImageSource, read_data_url
from baton.router.api.limits import MAX_TOTAL_PIXELS
from baton.router.api.token_ids import check_token_ids
from baton.router.generation import Limits, compact


class Prompt(Struct):
    field: str
    tokens: Sequence[int]
    images: tuple[Image, ...] = ()
    form: ReplyForm = ReplyForm()
    echo: Echo | None = None


@contextmanager
def _too_long_refused(field: str, limits: Limits) -> Iterator[None]:
    try:
        yield
    except TooManyTokensError as error:
        problem = f"about {error.tokens} tokens cannot fit the maximum context length of {limits.max_length}"
        raise RequestError(field, problem) from None


class PromptMaker:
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
            check_token_ids(given, limits, field)
            return Prompt(field, compact(given), echo=self._echo_of_tokens(list(given)) if echo else None)
        tokenizer = self.tokenizer_for(field)
        with _too_long_refused(field, limits):
            tokens = tokenizer.encode(given, add_special_tokens=add_special_tokens, limit=2 * limits.max_length)
        check_token_ids(tokens, limits, field)
        prompt = Prompt(field, compact(tokens))
        if echo:
            prompt.echo = Echo(tokens, given, tokenizer.offsets(given, add_special_tokens=add_special_tokens))
        return prompt

    def chat(
        self, conversation: Conversation, sources: list[ImageSource], limits: Limits
    ) -> tuple[Prompt, list[ImageSource]]:
        """The prompt with a placeholder for each image, and the images in the order of their placeholders."""
        chat_format, layout = self.chat_format(), self._text.image_layout
        if sources and layout is None:
            raise RequestError(sources[0].field, "this model takes only text")
        rendered = chat_format.render(conversation)
        if layout and sources:
            rendered, order = place_images(rendered, layout.placeholder)
            sources = [sources[index] for index in order]
        with _too_long_refused("messages", limits):
            tokens = chat_format.encoder.encode(rendered, limit=2 * limits.max_length).tolist()
        check_token_ids(tokens, limits, "messages")
        return Prompt("messages", compact(tokens), form=chat_format.reply_form(conversation, rendered)), sources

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
                problem = f"this image ends past the maximum context length of {limits.max_length} tokens"
                raise RequestError(source.field, problem)
        return Prompt(prompt.field, compact([*tokens, *prompt.tokens[done:]]), tuple(images), prompt.form)

    def _echo_of_tokens(self, tokens: list[int]) -> Echo:
        if self._text.tokenizer is None:
            return Echo(tokens, "", [0] * len(tokens))
        detokenizer, pieces, offsets = Detokenizer(self._text.tokenizer.bytes_of), [], []
        for token in tokens:
            offsets.append(detokenizer.characters)
            pieces.append(detokenizer.push(token))
        return Echo(tokens, "".join(pieces) + detokenizer.flush(), offsets)
