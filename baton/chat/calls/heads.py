"""Reads the head of a call: as much as it takes to know its name, and that it is no mere mention of a tag."""

import re
from collections.abc import Collection

from msgspec import Struct

from baton.chat.calls.argument_writer import json_object
from baton.chat.calls.formats import CallFormat
from baton.chat.calls.loose_json import QUOTES, copy_value, has_member, skip_colon
from baton.chat.calls.scanner import Reading, Scanner

_NAME = re.compile(r"[\w.:/-]*")
_MAX_NAME = 256
_ARGUMENTS_KEYS = ("arguments", "parameters")
_KEYS = tuple(quote + key + quote for key in ("name", "type", *_ARGUMENTS_KEYS) for quote in QUOTES)
_NOTHING = ("null", "[]", '""')


class Head(Struct):
    name: str
    is_json: bool
    arguments: str | None = None  # a JSON object, if the head has had to read them
    is_closed: bool = False  # whether the head has read all of a JSON call


def read_head(scanner: Scanner, call_format: CallFormat, names: Collection[str] | None) -> Reading[Head | None]:
    """Without a wrapper there is less to go by, and the name must be among `names`. In a wrapper that is None."""
    elements = call_format.elements
    if (yield from scanner.accept("{")):
        return (yield from _read_json_head(scanner, names))
    if not elements.call:
        name = yield from scanner.take_run(_NAME, _MAX_NAME)
    elif (yield from scanner.accept(*elements.call)) and (yield from scanner.accept("=", " name=")):
        name = yield from _read_name(scanner, names, (yield from scanner.accept(*QUOTES)), ">")
    else:
        return None
    yield from scanner.skip_space()
    if name and (yield from scanner.next_is("{", *elements.parameter, *elements.call_end, *call_format.closing)):
        return Head(name, is_json=False)
    return None


def _read_json_head(scanner: Scanner, names: Collection[str] | None) -> Reading[Head | None]:
    name, arguments, is_first = "", None, True
    while more := (yield from has_member(scanner, "}", is_first)):
        is_first = False
        key = (yield from scanner.accept(*_KEYS))[1:-1]
        if not key or not (yield from skip_colon(scanner)):
            return None
        if key == "type":
            if not (yield from scanner.accept('"function"', "'function'")):
                return None
        elif key == "name":
            quote = yield from scanner.accept(*QUOTES)
            if not quote or not (name := (yield from _read_name(scanner, names, quote))):
                return None
        elif name and (yield from _opens_an_object(scanner)):
            return Head(name, is_json=True)
        elif (names is not None and not name) or (arguments := (yield from _read_arguments(scanner))) is None:
            return None
        if name and arguments is not None:
            return Head(name, is_json=True, arguments=arguments)
    return (
        Head(name, is_json=True, arguments="{}", is_closed=True) if name and more is False and names is None else None
    )


def _read_name(scanner: Scanner, names: Collection[str] | None, quote: str, end: str = "") -> Reading[str]:
    """Takes the name, the closing `quote` and `end`. Returns "" if it is no tool's name."""
    closing = quote + end
    if names is not None:  # Matching them directly gives up at the first wrong character.
        return (yield from scanner.accept(*(name + closing for name in names))).removesuffix(closing)
    name = yield from scanner.take_run(_NAME, _MAX_NAME)
    return name if (yield from scanner.accept(closing)) else ""


def _opens_an_object(scanner: Scanner) -> Reading[bool]:
    """Takes nothing. `{...}` and `{<arguments>}` are how prose describes a call."""
    mark, character = scanner.mark(), "."
    if (yield from scanner.accept("{")):
        yield from scanner.skip_space()
        character = yield from scanner.peek()
    scanner.rewind(mark)
    return character not in (".", "…", "<")


def _read_arguments(scanner: Scanner) -> Reading[str | None]:
    """Arguments that cannot stream, because they precede the name or are encoded as a string."""
    pieces: list[str] = []
    if not (yield from copy_value(scanner, pieces.append)):
        return None
    value = "".join(pieces)
    return "{}" if value in _NOTHING else json_object(value)
