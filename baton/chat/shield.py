"""Keeps clients' text from spelling a control token, by putting a secret inside each spelling until it is encoded."""

import re
import secrets
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from typing import Any

_WINDOW = 2**16  # characters that one regex call reads, since it holds the GIL
_BRACKETED = re.compile(r"(\W+)\w.*?(\W*)", re.DOTALL)
# Templates look these keys up, so they stay whole even where a control token is one of them in brackets.
_SCHEMA_WORDS = {"name", "description", "parameters", "properties", "type", "required", "items", "enum"}


class Spellings:
    """Finds any of many words in a text."""

    def __init__(self, words: Collection[str]) -> None:
        self._pattern = re.compile(_trie_pattern(sorted(words)))
        self._longest = max(map(len, words), default=0)

    def find_all(self, text: str) -> Iterator[re.Match[str]]:
        position = 0
        while position < len(text):
            window_end = position + _WINDOW
            for match in self._pattern.finditer(text, position, window_end + self._longest):
                if match.start() >= window_end:
                    break
                position = match.end()
                yield match
            position = max(position, window_end)

    def match(self, text: str) -> re.Match[str] | None:
        return self._pattern.match(text)


class Shield:
    def __init__(self, controls: Collection[str]) -> None:
        self._secret = secrets.token_hex(8)
        # A pattern for each first character, since a regex with a literal prefix scans several times faster.
        self._starts = {
            first: re.compile(f"{re.escape(first)}(?={_trie_pattern(rests)})")
            for first, rests in _by_first_character(sorted(controls))
        }
        self._longest = max(map(len, controls), default=0)
        # A template may complete a spelling: by joining two messages, or by putting brackets around a name.
        self._beginnings = {control[:end] for control in controls for end in range(1, len(control))}
        self._middles: set[str] = set()
        endings = set()
        for control in controls:
            if brackets := _BRACKETED.fullmatch(control):
                for start in range(1, brackets.end(1) + 1):
                    endings.add(control[start:])
                    self._middles |= {control[start:end] for end in range(brackets.start(2), len(control))}
        self._middles -= _SCHEMA_WORDS
        self._endings = Spellings(endings)

    def apply(self, value: Any) -> Any:
        """A copy of JSON-like data whose strings will be encoded as plain text."""
        if isinstance(value, str):
            return self._shield_text(value) if value else value
        if isinstance(value, dict):
            return {self.apply(key): self.apply(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.apply(item) for item in value]
        return value

    def remove(self, text: str) -> str:
        return text.replace(self._secret, "")

    def _shield_text(self, text: str) -> str:
        places = set(self._places_at_the_ends(text))
        for first, pattern in self._starts.items():
            if first in text:
                for start in range(0, len(text), _WINDOW):
                    places.update(
                        match.end() for match in pattern.finditer(text, start, start + _WINDOW + self._longest)
                    )
        if not places:
            return text
        cuts = sorted(places)
        return self._secret.join(text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True))

    def _places_at_the_ends(self, text: str) -> Iterator[int]:
        """Where to break a part of a spelling at either end of `text`, which a template may trim."""
        trimmed = text.strip()
        if not trimmed:
            return
        offset = text.index(trimmed[0])
        if trimmed in self._middles or self._endings.match(trimmed):
            yield offset + 1
        for first in self._starts:
            start = trimmed.find(first, max(len(trimmed) - self._longest, 0))
            while start >= 0:
                if trimmed[start:] in self._beginnings:
                    yield offset + start + 1
                start = trimmed.find(first, start + 1)


def _by_first_character(words: Iterable[str]) -> list[tuple[str, list[str]]]:
    groups = groupby(filter(None, words), key=lambda word: word[0])
    return [(first, [word[1:] for word in group]) for first, group in groups]


def _trie_pattern(words: list[str]) -> str:
    """A pattern for the longest of these sorted words. It is a trie, since a vocabulary may reserve a thousand."""
    branches = [re.escape(first) + _trie_pattern(rests) for first, rests in _by_first_character(words)]
    if "" in words:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"
