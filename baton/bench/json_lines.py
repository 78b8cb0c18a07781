"""Reads a file of JSON objects, reporting a bad one by its line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from baton.errors import BatonError

Row = TypeVar("Row")
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]\ufeff]*")  # so an array will do, and so will files joined end to end


def read_json_lines(path: Path, row_type: type[Row]) -> Iterator[tuple[str, Row]]:
    return parse_json_lines(path, read_text(path), row_type)


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise BatonError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BatonError(f"{path}, line {line}: not UTF-8 text") from error
    if not text.strip():
        raise BatonError(f"{path} is empty")
    return text


def parse_json_lines(path: Path, text: str, row_type: type[Row]) -> Iterator[tuple[str, Row]]:
    """Each row, after the words that say where it is. Numbers may be quoted, and unknown fields are skipped."""
    decoder = json.JSONDecoder()
    line, previous, start = 1, 0, _next_object(text, 0)
    if start == len(text):
        raise BatonError(f"{path} is empty")
    while start < len(text):
        line += text.count("\n", previous, start)
        where = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
            row = msgspec.convert(value, row_type, strict=False)
        except json.JSONDecodeError as error:
            raise BatonError(f"{where}: not valid JSON: {error.msg}") from error
        except (ValueError, RecursionError) as error:
            raise BatonError(f"{where}: {str(error).replace('`$.', '`')}") from error
        yield where, row
        previous, start = start, _next_object(text, end)


def _next_object(text: str, position: int) -> int:
    match = _BETWEEN_OBJECTS.match(text, position)
    return match.end() if match else position
