"""Lets a recursive-descent parser read text that is still arriving.

A reading method is a generator, which yields whenever its answer depends on text that has not come yet. A parser built
from them therefore gives the same result however the text is split.
"""

import re
import sys
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._taken: list[str] = []
        self._ended = False
        self.cut = False  # whether the text was cut short; the start of a marker at its end is then dropped

    def feed(self, piece: str) -> None:
        self._text, self._position = self._text[self._position :] + piece, 0

    def end(self, *, cut: bool) -> None:
        """After this, no reading method yields."""
        self._ended, self.cut = True, cut

    @property
    def is_drained(self) -> bool:
        return self._position == len(self._text)

    @property
    def is_at_end(self) -> bool:
        return self._ended and self.is_drained

    def take(self, count: int) -> str:
        """Characters that are known to have arrived."""
        piece = self._text[self._position : self._position + count]
        self._position += len(piece)
        self._taken.append(piece)
        return piece

    def mark(self) -> int:
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        taken = self.since(mark)
        del self._taken[mark:]
        if len(taken) <= self._position:
            self._position -= len(taken)
        else:
            self._text, self._position = taken + self._text[self._position :], 0

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.is_drained and not self._ended:
            yield
        return self._text[self._position : self._position + 1]

    def next_is(self, *markers: str) -> Reading[str]:
        """The marker that comes next, or "". None of them may begin with another."""
        longest = max(map(len, markers), default=0)
        while True:
            ahead = self._text[self._position : self._position + longest]
            if ahead.startswith(markers):
                return next(marker for marker in markers if ahead.startswith(marker))
            if not any(marker.startswith(ahead) for marker in markers):
                return ""
            if self._ended:
                self.take(len(ahead) if self.cut else 0)
                return ""
            yield

    def accept(self, *markers: str) -> Reading[str]:
        """Like `next_is`, and takes the marker."""
        marker = yield from self.next_is(*markers)
        return marker and self.take(len(marker))

    def take_run(self, run: re.Pattern[str], limit: int = sys.maxsize) -> Reading[str]:
        """Up to `limit` characters. `run` is a character class and a star."""
        mark = self.mark()
        while True:
            found = run.match(self._text, self._position, min(self._position + limit, len(self._text)))
            assert found
            limit -= len(self.take(len(found[0])))
            if not limit or not self.is_drained or self._ended:
                return self.since(mark)
            yield

    def skip_space(self) -> Reading[str]:
        return self.take_run(_SPACE)

    def copy_until(self, markers: tuple[str, ...], write: Write) -> Reading[str]:
        """Writes the text before the first marker. Returns the marker without taking it, or "" at the end."""
        whole, partial, longest = _patterns(markers)
        while True:
            text, start = self._text, self._position
            found = whole.search(text, start)
            stop = found or partial.search(text, max(start, len(text) - longest))
            if count := (stop.start() if stop else len(text)) - start:
                write(self.take(count))
            if found:
                return found[0]
            if self._ended:
                if (rest := self.take(longest)) and not self.cut:
                    write(rest)
                return ""
            yield


def read_whole(text: str, read: Callable[[Scanner], Reading[bool]]) -> bool:
    """Whether `read` succeeds on this complete text, and leaves only whitespace."""
    scanner = Scanner()
    scanner.feed(text.rstrip())
    scanner.end(cut=False)
    try:
        next(read(scanner))
    except StopIteration as stop:
        return stop.value and scanner.is_at_end
    raise AssertionError("a reader waited for text after its end")


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """For a whole marker, and for the start of one at the end of the text."""
    starts = {re.escape(marker[:end]) for marker in markers for end in range(1, len(marker))}
    whole = re.compile("|".join(map(re.escape, markers)) or "(?!)")
    return whole, re.compile(rf"(?:{'|'.join(starts) or '(?!)'})\Z"), max(map(len, markers), default=0)
