"""Turns a reply's tokens into text as they arrive."""

from codecs import utf_8_decode
from collections.abc import Mapping, Sequence

from baton.chat.markers import MarkerWatch


class Detokenizer:
    """Withholds partial characters and possible stop strings. A token's cost does not grow with the reply."""

    def __init__(self, bytes_of: Mapping[int, bytes], stop: Sequence[str] = (), min_tokens: int = 0) -> None:
        """Stop strings do not count in the first `min_tokens` tokens."""
        self._unwatched = min_tokens
        self._bytes_of = bytes_of
        self._stop = MarkerWatch(stop) if stop else None
        self._partial = b""
        self.characters = 0  # decoded so far, shown or withheld
        self.stopped = ""  # the stop string that has appeared, if any

    def push(self, token: int) -> str:
        """The text that this token releases. Push no more once `stopped` is set."""
        data = self._partial + self._bytes_of[token]
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        self.characters += len(text)
        if self._unwatched:
            self._unwatched -= 1
        elif self._stop is not None:
            text, self.stopped, _ = self._stop.feed(text)
        return text

    def flush(self) -> str:
        """What was withheld, when the reply has ended."""
        if self.stopped:
            return ""
        return (self._stop.flush() if self._stop else "") + self._partial.decode(errors="replace")
