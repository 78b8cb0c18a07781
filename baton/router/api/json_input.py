"""Decodes JSON from a client into data that holds no NaN, no lone surrogate and no deep nesting."""

import codecs
import json
from contextlib import suppress
from typing import Any

import msgspec

from baton.errors import RequestError
from baton.router.api.json_pieces import PIECE_BYTES, PieceDecoder
from baton.router.api.limits import MAX_JSON_DEPTH, MAX_JSON_VALUES

_ONE_CALL_BYTES = 2**21  # one call holds the GIL, for a few milliseconds at this size


def read_object(data: bytes | bytearray, field: str = "") -> dict[str, Any]:
    """`field` names the string that holds the JSON, unless that is the whole body."""
    value = _decode(data, field)
    if not isinstance(value, dict):
        raise RequestError(field or "body", "must be a JSON object")
    return value


def _decode(data: bytes | bytearray, field: str) -> Any:
    if len(data) <= _ONE_CALL_BYTES and _has_few_values(data):
        with suppress(ValueError, RecursionError):  # PieceDecoder finds the fault again, and names its field
            value = msgspec.json.decode(data)
            if data.count(b"[") + data.count(b"{") <= MAX_JSON_DEPTH or not _is_too_deep(value):
                return value
    return PieceDecoder(_as_utf8(data, field), field).decode()


def _has_few_values(data: bytes | bytearray) -> bool:
    """Each value takes two bytes at least, and all but the outermost follow a comma or an opening bracket."""
    return len(data) <= 2 * MAX_JSON_VALUES or sum(map(data.count, b",[{")) < MAX_JSON_VALUES


def _as_utf8(data: bytes | bytearray, field: str) -> bytes | bytearray:
    """Windows tools save JSON with a byte order mark, or as UTF-16."""
    encoding = json.detect_encoding(data)
    if encoding == "utf-8":
        return data
    pieces = (bytes(data[start : start + PIECE_BYTES]) for start in range(0, len(data), PIECE_BYTES))
    try:
        return b"".join(text.encode() for text in codecs.iterdecode(pieces, encoding))
    except UnicodeError:
        raise RequestError(field or "body", f"is not valid {encoding}") from None


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)
