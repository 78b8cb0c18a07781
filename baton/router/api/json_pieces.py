"""Decodes a large JSON text in small pieces, and stops at the first limit that it passes.

A JSON library holds the GIL for a whole text, and builds every object before any can be counted: 32 MiB of `{},` would
stop all streams for seconds. Here the containers are walked in Python, and msgspec decodes what they hold.
"""

import re
from array import array
from typing import Any, NoReturn

import msgspec

from baton.errors import RequestError
from baton.router.api import limits
from baton.router.api.failures import TooLargeError

PIECE_BYTES = 2**17

_SPACE = re.compile(rb"[ \t\r\n]*")
_SCALAR = re.compile(rb"[-+.\w]{0,1024}")
# Whole escapes only, with a surrogate pair as one, so that a string may be cut where a match ends.
_STRING_PIECE = re.compile(
    rb'(?:[^"\\]+|\\[^u]|\\u(?![dD][89a-fA-F])\w{4}|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)*', re.DOTALL
)
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_INTEGERS = re.compile(rb"[-0-9, \t\r\n]*")
_NOT_FINITE = re.compile(rb"NaN|-?Infinity|-?[0-9.]+[eE]\+?[0-9]{3,}")

_decode = msgspec.json.Decoder().decode


class PieceDecoder:
    """A body's lists of token ids become arrays, which take a tenth of the memory of lists."""

    def __init__(self, data: bytes | bytearray, field: str) -> None:
        self._data = data
        self._field = field
        self._at = 0
        self._path: list[str | int] = []
        self._values = 0
        self._token_ids = 0

    def decode(self) -> Any:
        value = self._value()
        if self._peek():
            self._fail("expected the end")
        return value

    def _value(self) -> Any:
        self._values += 1
        if self._values > limits.MAX_JSON_VALUES:
            problem = f"holds more than the limit of {limits.MAX_JSON_VALUES:,} JSON values, not counting token ids"
            raise TooLargeError(self._field or "body", problem)
        first = self._peek()
        if first == b'"':
            return self._string()
        if first not in (b"{", b"["):
            return self._scalar()
        if len(self._path) == limits.MAX_JSON_DEPTH:
            problem = f"JSON is nested deeper than the limit of {limits.MAX_JSON_DEPTH} levels"
            raise RequestError(self._field or "body", problem)
        self._at += 1
        return self._object() if first == b"{" else self._list()

    def _object(self) -> dict[str, Any]:
        members: dict[str, Any] = {}
        while not self._closes(b"}", is_first=not members):
            if self._peek() != b'"':
                self._fail("expected a name in double quotes")
            name = self._string()
            self._expect(b":")
            self._path.append(name)
            members[name] = self._value()
            self._path.pop()
        return members

    def _list(self) -> Any:
        match self._path:
            case ["prompt" | "tokens"] | ["prompt", int()] if not self._field:
                if token_ids := self._token_id_list():
                    return token_ids
        items: list[Any] = []
        while not self._closes(b"]", is_first=not items):
            self._path.append(len(items))
            items.append(self._value())
            self._path.pop()
        return items

    def _token_id_list(self) -> "array[int] | None":
        """None, with nothing consumed, if the list holds anything else."""
        data, start, token_ids = self._data, self._at, array("i")
        while True:
            stop = self._match_end(_INTEGERS, start)
            is_last = data[stop : stop + 1] == b"]"
            if not is_last:
                stop = data.rfind(b",", start, stop)
            try:
                piece = array("i", _decode(b"[" + data[start:stop] + b"]") if stop > start else ())
            except (ValueError, OverflowError):
                return None
            if not piece:
                return None
            token_ids += piece
            self._token_ids += len(piece)
            if self._token_ids > limits.MAX_PROMPT_TOKENS:
                raise TooLargeError(self._place(), f"is past the limit of {limits.MAX_PROMPT_TOKENS:,} token ids")
            start = stop + 1
            if is_last:
                self._at = start
                return token_ids

    def _string(self) -> str:
        data, pieces = self._data, []
        self._at += 1
        while True:
            stop = self._match_end(_STRING_PIECE, self._at)
            is_last = data[stop : stop + 1] == b'"'
            while self._at < stop < len(data) and data[stop] & 0xC0 == 0x80:  # inside a UTF-8 character
                stop -= 1
            if stop == self._at and not is_last:
                if _SURROGATE.match(data, stop):
                    raise RequestError(self._place(), "holds a lone surrogate, which is not valid Unicode")
                self._fail("a string is cut short, or has a bad escape")
            try:
                pieces.append(_decode(b'"' + data[self._at : stop] + b'"'))
            except ValueError:
                self._fail("a string holds a control character, a bad escape or bytes that are not UTF-8")
            self._at = stop + 1 if is_last else stop
            if is_last:
                return pieces[0] if len(pieces) == 1 else self._join(pieces)

    def _join(self, pieces: list[str]) -> str:
        """One emoji makes a whole string take four bytes a character, so only ASCII, such as base64, may be longer."""
        if sum(map(len, pieces)) > limits.MAX_PROMPT_CHARACTERS and not all(map(str.isascii, pieces)):
            raise TooLargeError(self._place(), f"is past the limit of {limits.MAX_PROMPT_CHARACTERS:,} characters")
        return "".join(pieces)

    def _scalar(self) -> Any:
        stop = self._match_end(_SCALAR, self._at)
        text = self._data[self._at : stop]
        try:
            value = _decode(text)
        except ValueError:
            if _NOT_FINITE.fullmatch(text):
                raise RequestError(self._place(), "must be a finite number") from None
            self._fail("expected a value")
        self._at = stop
        return value

    def _closes(self, bracket: bytes, *, is_first: bool) -> bool:
        """Consume the closing bracket, or else the comma before any item but the first."""
        if self._peek() == bracket:
            self._at += 1
            return True
        if not is_first:
            self._expect(b",")
        return False

    def _expect(self, mark: bytes) -> None:
        if self._peek() != mark:
            self._fail(f"expected '{mark.decode()}'")
        self._at += 1

    def _peek(self) -> bytes | bytearray:
        """Skip white space, and return the next byte, or no byte at the end."""
        while (byte := self._data[self._at : self._at + 1]) and byte in b" \t\r\n":
            self._at = self._match_end(_SPACE, self._at)
        return byte

    def _match_end(self, pattern: re.Pattern[bytes], start: int) -> int:
        match = pattern.match(self._data, start, start + PIECE_BYTES)
        assert match is not None  # every pattern matches the empty string
        return match.end()

    def _place(self) -> str:
        steps = (f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in self._path)
        return (self._field + "".join(steps)).removeprefix(".") or "body"

    def _fail(self, problem: str) -> NoReturn:
        raise RequestError(self._field or "body", f"is not valid JSON: {problem} at byte {self._at}") from None
