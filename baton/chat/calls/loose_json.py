"""Rewrites the JSON that models write as valid JSON, while it arrives.

It takes raw control characters and unknown escapes in strings, single quotes, unquoted keys, trailing commas, and
Python's True, False and None. Each function starts at what it reads, and returns false or None if that is garbled.
"""

import json
import re

from baton.chat.calls.scanner import Reading, Scanner, Write, read_whole

QUOTES = ('"', "'")
WORD = re.compile(r"[\w.+$-]*")

_CLOSERS = {"{": "}", "[": "]"}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_HEX = re.compile(r"[0-9a-fA-F]*")
_HIGH_SURROGATES, _LOW_SURROGATES = range(0xD800, 0xDC00), range(0xDC00, 0xE000)

quote = json.JSONEncoder(ensure_ascii=False).encode


def repair(text: str) -> str | None:
    """The valid JSON for a complete text."""
    pieces: list[str] = []
    return "".join(pieces) if read_whole(text, lambda scanner: copy_value(scanner, pieces.append)) else None


def copy_value(scanner: Scanner, write: Write) -> Reading[bool]:
    """It keeps a stack of its own, so no depth of nesting overflows Python's."""
    closers: list[str] = []
    while True:
        yield from scanner.skip_space()
        character = yield from scanner.peek()
        if is_first := character in _CLOSERS:
            write(scanner.take(1))
            closers.append(_CLOSERS[character])
        elif not (yield from (_copy_string if character in QUOTES else _copy_word)(scanner, write)):
            return False
        while closers and not (more := (yield from has_member(scanner, closers[-1], is_first))):
            if more is None:
                return False
            write(closers.pop())
            is_first = False
        if not closers:
            return True
        if not is_first:
            write(", ")
        if closers[-1] == "}":
            if (key := (yield from read_key(scanner))) is None:
                return False
            write(f"{quote(key)}: ")


def has_member(scanner: Scanner, closer: str, is_first: bool) -> Reading[bool | None]:
    """Whether an object or an array goes on. Takes the comma, or the `closer`."""
    mark = scanner.mark()
    yield from scanner.skip_space()
    comma = yield from scanner.accept(",")
    yield from scanner.skip_space()
    if (yield from scanner.accept(closer)):
        return False
    if comma or is_first:
        return True
    scanner.rewind(mark)  # without the space, a garbled `2 3` would be passed on as 23
    return None


def read_key(scanner: Scanner) -> Reading[str | None]:
    """Also takes the colon, and the space around it."""
    if (yield from scanner.peek()) in QUOTES:
        key = yield from read_string(scanner)
    else:
        key = (yield from scanner.take_run(WORD)) or None
    return key if key is not None and (yield from skip_colon(scanner)) else None


def skip_colon(scanner: Scanner) -> Reading[bool]:
    yield from scanner.skip_space()
    colon = yield from scanner.accept(":")
    yield from scanner.skip_space()
    return bool(colon)


def read_string(scanner: Scanner) -> Reading[str | None]:
    pieces: list[str] = []
    return json.loads("".join(pieces)) if (yield from _copy_string(scanner, pieces.append)) else None


def _copy_word(scanner: Scanner, write: Write) -> Reading[bool]:
    word = yield from scanner.take_run(WORD)
    write(_CONSTANTS.get(word.lower(), word))
    return word.lower() in _CONSTANTS or bool(_NUMBER.fullmatch(word))


def _copy_string(scanner: Scanner, write: Write) -> Reading[bool]:
    stops = (scanner.take(1), "\\")
    write('"')
    while stop := (yield from scanner.copy_until(stops, lambda text: write(quote(text)[1:-1]))):
        scanner.take(1)
        if stop != "\\":
            write('"')
            return True
        write((yield from _read_escape(scanner)))
    return False


def _read_escape(scanner: Scanner) -> Reading[str]:
    """What follows a backslash. One that escapes nothing, as in a regex or a Windows path, stands for itself."""
    if letter := (yield from scanner.accept(*"\"\\/bfnrt'")):
        return letter if letter == "'" else f"\\{letter}"
    code = yield from _read_code_unit(scanner, "u")
    if code < 0:
        return "\\\\"
    if code in _HIGH_SURROGATES:
        mark = scanner.mark()
        if (low := (yield from _read_code_unit(scanner, "\\u"))) in _LOW_SURROGATES:
            return f"\\u{code:04x}\\u{low:04x}"
        scanner.rewind(mark)
    # Half of a surrogate pair cannot be sent as UTF-8.
    return "\\ufffd" if code in _HIGH_SURROGATES or code in _LOW_SURROGATES else f"\\u{code:04x}"


def _read_code_unit(scanner: Scanner, prefix: str) -> Reading[int]:
    """Four hexadecimal digits after `prefix`. If they are not there, it takes nothing and returns -1."""
    mark = scanner.mark()
    if (yield from scanner.accept(prefix)) and len(digits := (yield from scanner.take_run(_HEX, 4))) == 4:
        return int(digits, 16)
    scanner.rewind(mark)
    return -1
