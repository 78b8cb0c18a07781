"""Encodes a rendered chat so that only the format, and never a message, can produce a control token.

Before rendering, the shield breaks each control token's spelling in the messages. The spellings still whole afterwards
are the format's own. They become secret aliases, which a second tokenizer knows in place of the real spellings.
"""

import secrets
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from baton.chat.long_text import check_count, encode_chunks
from baton.chat.pipeline import Pipeline
from baton.chat.shield import Shield, Spellings
from baton.chat.token_cache import TokenCache
from baton.chat.vocabulary import Vocabulary

_MIN_SEGMENT_CHARACTERS = 256  # a shorter segment costs more to look up than to tokenise
_MAX_USUAL_CHARACTERS_A_TOKEN = 8


class PromptEncoder:
    def __init__(self, vocabulary: Vocabulary, controls: Collection[str]) -> None:
        controls = [spelling for spelling in controls if len(spelling) > 1]
        self._shield = Shield(controls)
        self.shield, self.unshield = self._shield.apply, self._shield.remove
        self._aliases = {spelling: f"[{secrets.token_hex(8)}]" for spelling in controls}
        self._controls = Spellings(controls)
        self._pipeline = Pipeline(vocabulary.renamed(self._aliases))
        self._cache = TokenCache()
        # Boundaries that share their first character are found several times faster.
        commonest = [first for first, _ in Counter(spelling[0] for spelling in controls).most_common(1)]
        self._boundaries = Spellings([each for each in controls if each[0] in commonest and self._is_boundary(each)])

    def encode(self, rendered: str, *, limit: int | None = None, salt: str = "") -> array:
        """Raises TooManyTokensError past `limit`. Only calls with one `salt` share cached tokens."""
        tokens = array("i")
        for start, end in self._segments(rendered):
            segment = rendered[start:end]
            key = self._cache.key(salt, segment)
            if (found := self._cache.get(key)) is None:
                found, text = array("i"), self._aliased(segment)
                for chunk, done in encode_chunks(self._pipeline, text):
                    found += chunk
                    check_count(
                        len(tokens) + len(found), limit, (start + len(segment) * done / len(text)) / len(rendered)
                    )
                self._cache.put(key, found)
            tokens += found
            check_count(len(tokens), limit, end / len(rendered))
        return tokens

    def check_size(self, texts: Iterable[str], limit: int | None) -> None:
        """Raise TooManyTokensError for texts that are far over `limit`, before rendering makes copies of them."""
        texts = list(texts)
        characters = sum(map(len, texts))
        if limit is None or characters <= limit * _MAX_USUAL_CHARACTERS_A_TOKEN:
            return
        tokens = start = 0
        for text in texts:
            for chunk, done in encode_chunks(self._pipeline, text):
                tokens += len(chunk)
                check_count(tokens, limit, (start + done) / characters)
            start += len(text)

    def _segments(self, rendered: str) -> Iterator[tuple[int, int]]:
        """Spans that tokenise alone as they do together. A longer conversation begins with the same spans."""
        start = 0
        for boundary in self._boundaries.find_all(rendered):
            if boundary.start() - start >= _MIN_SEGMENT_CHARACTERS:
                yield start, boundary.start()
                start = boundary.start()
        if rendered:
            yield start, len(rendered)

    def _is_boundary(self, control: str) -> bool:
        """Whether text may be cut before this token: not if it takes the space before it, or is normalized with it."""
        encode, after = self._pipeline.encode, f"{self._aliases[control]} b"
        return all(encode(before + after) == encode(before) + encode(after) for before in ("a", "a "))

    def _aliased(self, segment: str) -> str:
        pieces, start = [], 0
        for control in self._controls.find_all(segment):
            pieces += [segment[start : control.start()], self._aliases[control[0]]]
            start = control.end()
        return self.unshield("".join([*pieces, segment[start:]]))
