"""Tokenises a long text in chunks. The library takes over a hundred bytes of memory for each character of one call."""

import re
from array import array
from collections.abc import Iterator
from itertools import islice

from baton.chat.pipeline import Pipeline

CHUNK_CHARACTERS = 2**15
MAX_UNBROKEN_CHARACTERS = 2**17  # a run that offers no boundary is cut here, even inside what would be one token

_WORD_END = re.compile(r"\w(?=\W)")
_TRIES = 16
_CONTEXT = 256  # characters on each side of a cut


class TooManyTokensError(Exception):
    def __init__(self, tokens: int) -> None:
        super().__init__(f"the text has about {tokens} tokens")
        self.tokens = tokens  # extrapolated from the part that was tokenised


def check_count(tokens: int, limit: int | None, share: float) -> None:
    """Raise if the `tokens` that this `share` of a text came to are over the limit."""
    if limit is not None and tokens > limit:
        raise TooManyTokensError(round(tokens / share))


def encode_chunks(pipeline: Pipeline, text: str) -> Iterator[tuple[array, int]]:
    """Each chunk's tokens, and its end in `text`. Together they are the tokens of the whole text."""
    start = context_start = context_tokens = 0
    while start < len(text):
        end, next_context_tokens = _find_cut(pipeline, text, start)
        # A chunk is encoded behind the end of the previous one, since some tokenizers put a space before their input.
        yield array("i", pipeline.encode(text[context_start:end])[context_tokens:]), end
        start, context_tokens = end, next_context_tokens
        context_start = end - _CONTEXT if context_tokens else end


def _find_cut(pipeline: Pipeline, text: str, start: int) -> tuple[int, int]:
    """Where a chunk ends, and the number of tokens in the context before that place: 0 if the cut is forced."""
    last = start + MAX_UNBROKEN_CHARACTERS
    for word_end in islice(_WORD_END.finditer(text, start + CHUNK_CHARACTERS, last), _TRIES):
        cut = word_end.end()
        before = pipeline.encode(text[cut - _CONTEXT : cut])
        if pipeline.encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
            return cut, len(before)
    return min(last, len(text)), 0
