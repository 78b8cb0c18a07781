"""A checkpoint's tokenizer: text to ids, and ids to bytes."""

import re
from array import array
from collections.abc import Callable, Collection, Sequence

from baton.chat.harmony.tokens import STAND_INS
from baton.chat.long_text import TooManyTokensError, check_count, encode_chunks
from baton.chat.pipeline import Pipeline
from baton.chat.vocabulary import Vocabulary
from baton.errors import CheckpointError

__all__ = ["Tokenizer", "TooManyTokensError"]

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_MAX_SKIPPED_BYTES = 16  # how far `offsets` looks ahead for a token, past text that a normalizer has changed


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others, in order, from U+0100."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + rank): byte for rank, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class ByteTable(dict[int, bytes]):
    """Each token's bytes, worked out on first use."""

    def __init__(self, spell: Callable[[int], bytes]) -> None:
        self._spell = spell

    def __missing__(self, token: int) -> bytes:
        self[token] = spelling = self._spell(token)
        return spelling


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, markers: Collection[str] = ()) -> None:
        """`markers` are tokens that a reply shows even if they are special."""
        spec = vocabulary.renamed({})
        try:
            self.pipeline = Pipeline(spec)
        except ValueError as error:
            raise CheckpointError(f"cannot read {vocabulary.path}: {error}") from error
        ids = ((self.pipeline.token_to_id(added.content), added) for added in vocabulary.added.values())
        self.added = {token: added for token, added in ids if token is not None}
        self.marker_ids = {added.content: token for token, added in self.added.items() if added.content in markers}
        self.bytes_of = ByteTable(self._spell)
        self._reply_tables: dict[tuple[str, ...], ByteTable] = {}
        self._byte_level = "ByteLevel" in str(spec.get("decoder"))
        self._byte_fallback = "ByteFallback" in str(spec.get("decoder"))

        self._word = self.pipeline.encode("a")
        framed = self.pipeline.encode("a", add_special_tokens=True)
        start = next(at for at in range(len(framed) + 1) if framed[at : at + len(self._word)] == self._word)
        self._leading, self._trailing = framed[:start], framed[start + len(self._word) :]

    def encode(self, text: str, *, add_special_tokens: bool = True, limit: int | None = None) -> list[int]:
        return self.encode_prompt(text, add_special_tokens=add_special_tokens, limit=limit).tolist()

    def encode_prompt(self, text: str, *, add_special_tokens: bool = True, limit: int | None = None) -> array:
        """In a raw prompt, a special token's spelling is that token. Raises TooManyTokensError past `limit`."""
        leading, trailing = (self._leading, self._trailing) if add_special_tokens else ([], [])
        tokens = array("i", leading)
        for chunk, end in encode_chunks(self.pipeline, text):
            tokens += chunk
            check_count(len(tokens) + len(trailing), limit, end / len(text))
        tokens.extend(trailing)
        return tokens

    def offsets(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Where in `text` each token of `encode` starts. Found from their bytes, since tokenizers 1.0 keeps none."""
        data, position, characters = text.encode(), 0, 0
        offsets = []
        for token in self.encode_prompt(text, add_special_tokens=False):
            piece = self.bytes_of[token]
            if not data.startswith(piece, position):
                piece = piece.lstrip(b" ")  # a space that the tokenizer added
            start = data.find(piece, position, position + len(piece) + _MAX_SKIPPED_BYTES)
            start, end = (position, position) if start < 0 else (start, start + len(piece))
            begins_inside_character = start < len(data) and data[start] in _CONTINUATION_BYTES
            offsets.append(characters + _count_characters(data[position:start]) - begins_inside_character)
            characters += _count_characters(data[position:end])
            position = end
        if add_special_tokens:
            return [0] * len(self._leading) + offsets + [len(text)] * len(self._trailing)
        return offsets

    def decode(self, tokens: Sequence[int]) -> str:
        return self.pipeline.decode(list(tokens))

    def reply_bytes(self, shown: tuple[str, ...] = ()) -> ByteTable:
        """Like `bytes_of`, but special tokens are empty, except for the markers and those in `shown`.

        One in `shown` that has a stand-in is written as that.
        """
        if shown not in self._reply_tables:
            kept = {*self.marker_ids, *shown}
            written = {token: "" for token, added in self.added.items() if added.special and added.content not in kept}
            replaced = STAND_INS.keys() & shown
            written |= {
                token: STAND_INS[each.content] for token, each in self.added.items() if each.content in replaced
            }
            self._reply_tables[shown] = ByteTable(
                lambda token: written[token].encode() if token in written else self.bytes_of[token]
            )
        return self._reply_tables[shown]

    def _spell(self, token: int) -> bytes:
        if token in self.added:
            return self.added[token].content.encode()
        piece = self.pipeline.id_to_token(token)
        if piece is None:  # a model's vocabulary is often padded beyond its tokenizer's
            return b""
        if self._byte_level and _ALPHABET.keys() >= set(piece):
            return bytes(_ALPHABET[character] for character in piece)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Decoders strip the first token's leading space, so put a word before it.
        return self.decode([*self._word, token]).removeprefix(self.decode(self._word)).encode()


def _count_characters(utf8: bytes) -> int:
    """How many characters begin in these bytes."""
    return len(utf8.translate(None, _CONTINUATION_BYTES))
