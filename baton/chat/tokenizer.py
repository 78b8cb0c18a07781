"""A checkpoint's tokenizer: text to ids, and ids to bytes."""

import re
from collections.abc import Callable, Collection
from itertools import accumulate
from pathlib import Path
from typing import Any

import tokenizers

from baton.errors import CheckpointError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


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
    def __init__(self, path: Path, settings: dict[str, Any], markers: Collection[str] = ()) -> None:
        """`settings` is tokenizer_config.json. `markers` are tokens that a reply shows even if they are special."""
        try:
            self.pipeline = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # tokenizers raises the base class
            raise CheckpointError(f"cannot read {path}: {error}") from error
        self.pipeline.no_truncation()
        self.pipeline.no_padding()
        try:
            self._add_tokens(settings.get("added_tokens_decoder") or {})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{path.with_name('tokenizer_config.json')}: bad added_tokens_decoder") from error
        self.added: dict[int, tokenizers.AddedToken] = self.pipeline.get_added_tokens_decoder()
        self.longest_token = max(map(len, self.pipeline.get_vocab()), default=1)

        decoder = self.pipeline.decoder
        self._byte_level = "ByteLevel" in str(decoder)
        self._byte_fallback = "ByteFallback" in str(decoder)
        hidden = {token for token, added in self.added.items() if added.special and added.content not in markers}
        self.marker_ids = {added.content: token for token, added in self.added.items() if added.content in markers}
        self.bytes_of = ByteTable(self._spell)
        self.reply_bytes_of = ByteTable(lambda token: b"" if token in hidden else self.bytes_of[token])

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Encode a raw prompt, in which the spelling of a special token is that token."""
        # Unlike `encode`, the batch call releases the GIL.
        return self.pipeline.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def offsets(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Where in `text` each token of `encode` starts."""
        spans = self.pipeline.encode_batch([text], add_special_tokens=add_special_tokens)[0].offsets
        return list(accumulate((start for start, _ in spans), max))  # a token added at the end claims to be at 0

    def decode(self, tokens: list[int]) -> str:
        return self.pipeline.decode_batch([tokens], skip_special_tokens=False)[0]

    def _add_tokens(self, declared: dict[str, dict[str, Any]]) -> None:
        """Some checkpoints declare their newest tokens in tokenizer_config.json alone."""
        known = self.pipeline.get_added_tokens_decoder()
        for token in sorted(declared, key=int):
            if int(token) not in known:
                flags = {flag: declared[token][flag] for flag in _ADDED_TOKEN_FLAGS if flag in declared[token]}
                self.pipeline.add_tokens([tokenizers.AddedToken(declared[token]["content"], **flags)])

    def _spell(self, token: int) -> bytes:
        piece = self.pipeline.id_to_token(token)
        if piece is None:  # a model's vocabulary is often padded beyond its tokenizer's
            return b""
        if token in self.added:
            return piece.encode()
        if self._byte_level and _ALPHABET.keys() >= set(piece):
            return bytes(_ALPHABET[character] for character in piece)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if self.pipeline.decoder is None:
            return f" {piece}".encode()
        # Decoders strip the first token's leading space, so put another token before it.
        return self.pipeline.decoder.decode(["a", piece])[1:].encode()
