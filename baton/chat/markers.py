"""Finds strings in text that arrives in pieces."""

from collections.abc import Sequence


class MarkerWatch:
    """Passes text through, holding back an end that may yet grow into a marker."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self._first_characters = {marker[0] for marker in markers}
        self._longest = max(map(len, markers), default=0)
        self._held = ""

    def feed(self, piece: str) -> tuple[str, str, str]:
        """Like `str.partition` at the earliest marker. With none, the first part is the text that is safe to show."""
        text, self._held = self._held + piece, ""
        if self._first_characters.isdisjoint(text):
            return text, "", ""
        if found := [(text.index(marker), marker) for marker in self._markers if marker in text]:
            return text.partition(min(found)[1])
        for start in range(max(len(text) - self._longest + 1, 0), len(text)):
            if text[start] in self._first_characters:
                end = text[start:]
                if any(marker.startswith(end) for marker in self._markers):
                    self._held = end
                    return text[:start], "", ""
        return text, "", ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
