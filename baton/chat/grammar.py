"""Compiles grammars with llguidance. The router's check and the workers both come here, so that they agree."""

import codecs
from pathlib import Path
from typing import TYPE_CHECKING

from baton.chat.lark import GrammarError
from baton.chat.loading import ModelText, load_model_text
from baton.chat.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_LEXER_STATES = 250_000  # a kilobyte each; a string with a `maxLength` adds about six for each character

_FORCED_BYTES = 1024  # a mask needs only the next token, and the whole batch waits for it at every step

# Classes of tokens that llguidance allows at once where a lexeme takes them all. Its own shortest has 10
# characters, so it would try the whole vocabulary for each token near a string's `maxLength`.
_IN_STRING = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [r"[ \t\r\n]+", *(f"{_IN_STRING}{{1,{most}}}" for most in (2, 4, 6, 10, 16, 30)), f"{_IN_STRING}+"]


class _Vocabulary:
    """A tokenizer as llguidance's TokenizerWrapper takes it. Its own loader cannot read what tokenizers 1.0 saves."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.bytes_of[token] for token in range(vocab_size)]
        self.eos_token_id = eos_token_ids[0]
        # A grammar's free text never holds these tokens. They appear only where it names them.
        tags = (token for token, added in tokenizer.added.items() if added.special or added.is_bracketed)
        self.special_token_ids = sorted({*tags, *eos_token_ids})
        special = set(self.special_token_ids)
        self._plain = {data: token for token, data in enumerate(self.tokens) if data and token not in special}
        self._longest = max(map(len, self._plain))

    def __call__(self, data: bytes) -> list[int]:
        """The first tokens of text that a grammar forces. They must spell exactly that text, with no special token."""
        text, size = codecs.utf_8_decode(data[:_FORCED_BYTES])  # up to the last whole character
        tokens, data = self._tokenizer.pipeline.encode(text), data[:size]
        pieces = [self._tokenizer.bytes_of[token] for token in tokens]
        if b"".join(pieces) == data and [self._plain.get(piece) for piece in pieces] == tokens:
            return tokens
        tokens, start = [], 0
        while start < len(data):
            ends = range(min(start + self._longest, len(data)), start, -1)
            end = next((end for end in ends if data[start:end] in self._plain), None)
            if end is None:
                break
            tokens.append(self._plain[data[start:end]])
            start = end
        return tokens


def load_grammar_tokenizer(folder: Path, vocab_size: int) -> "LLTokenizer":
    return grammar_tokenizer(load_model_text(folder, with_chat=False), vocab_size)


def grammar_tokenizer(text: ModelText, vocab_size: int) -> "LLTokenizer":
    """Takes about a second for a large vocabulary. Raises GrammarError if the model cannot follow a grammar."""
    if text.tokenizer is None or not text.eos_token_ids:
        raise GrammarError(
            "replies cannot be constrained, since the model has no tokenizer or no end-of-sequence token"
        )
    from llguidance import LLTokenizer, TokenizerWrapper

    eos_token_ids = sorted(text.eos_token_ids)
    vocabulary = TokenizerWrapper(_Vocabulary(text.tokenizer, vocab_size, eos_token_ids))
    return LLTokenizer(vocabulary, eos_token=eos_token_ids, slices=_SLICES)


def compile_grammar(tokenizer: "LLTokenizer", grammar: str) -> "LLMatcher":
    """A matcher at the start of a reply, with its first mask computed. If that fails, its `is_error` is true."""
    from llguidance import LLMatcher, LLParserLimits

    # llguidance's defaults stop at about 500 optional properties in one object, and only once a reply reaches it.
    # These leave room for any schema within the limits that the router checks.
    limits = LLParserLimits(
        max_items_in_row=200_000,
        step_max_items=1_000_000,
        initial_lexer_fuel=20_000_000,
        step_lexer_fuel=4_000_000,
        max_lexer_states=MAX_LEXER_STATES,
        verbose_errors=False,
    )
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher
