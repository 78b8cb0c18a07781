"""Encodes a rendered chat so that only the format, and never a message, can produce a control token.

Before rendering, a secret is put inside each control spelling in the messages. The spellings still whole afterwards
are the format's own. They become secret aliases, which a second tokenizer knows in place of the real spellings.
The prompt is then encoded in one piece, so that merges and added spaces are those of the original tokenizer.
"""

import re
import secrets
from collections.abc import Collection
from itertools import groupby
from typing import Any

import tokenizers

from baton.chat.tokenizer import Tokenizer


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, controls: Collection[str]) -> None:
        controls = sorted(spelling for spelling in controls if len(spelling) > 1)
        self._secret = secrets.token_hex(8)
        self._aliases = {spelling: f"[{secrets.token_hex(8)}]" for spelling in controls}
        self._control = re.compile(_any_of(controls))
        # Only the first character is consumed, so that overlapping spellings are all found.
        starts = [f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first_character(controls)]
        self._control_start = re.compile("|".join(starts) or "(?!)")

        original = tokenizer.pipeline
        self._pipeline = tokenizers.Tokenizer(original.model)
        self._pipeline.normalizer = original.normalizer
        self._pipeline.pre_tokenizer = original.pre_tokenizer
        renamed = {
            token: tokenizers.AddedToken(
                self._aliases.get(added.content, added.content),
                single_word=added.single_word,
                lstrip=added.lstrip,
                rstrip=added.rstrip,
                normalized=added.normalized,
            )
            for token, added in tokenizer.added.items()
        }
        self._pipeline.add_tokens(list(renamed.values()))
        self._original_id = {self._pipeline.token_to_id(added.content): token for token, added in renamed.items()}

    def shield(self, value: Any) -> Any:
        """A copy of JSON-like data whose strings will be encoded as plain text."""
        if isinstance(value, str):
            return self._control_start.sub(rf"\g<0>{self._secret}", value)
        if isinstance(value, dict):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.shield(item) for item in value]
        return value

    def apart(self, text: str) -> str:
        """Shielded text that cannot complete a control spelling begun by the text before it."""
        return self._secret + text

    def unshield(self, text: str) -> str:
        return text.replace(self._secret, "")

    def encode(self, rendered: str) -> list[int]:
        aliased = self.unshield(self._control.sub(lambda match: self._aliases[match[0]], rendered))
        tokens = self._pipeline.encode_batch_fast([aliased], add_special_tokens=False)[0].ids
        return [self._original_id.get(token, token) for token in tokens]


def _by_first_character(words: list[str]) -> list[tuple[str, list[str]]]:
    groups = groupby(filter(None, words), key=lambda word: word[0])
    return [(first, [word[1:] for word in group]) for first, group in groups]


def _any_of(words: list[str]) -> str:
    """A pattern for the longest of these sorted words. It is a trie, since a vocabulary may reserve a thousand."""
    branches = [re.escape(first) + _any_of(rests) for first, rests in _by_first_character(words)]
    if "" in words:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"
