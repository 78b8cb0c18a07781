"""The keys that schema.py declares, and how text becomes a value of each."""

import difflib
import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import inspect

from baton.config.document import Entry
from baton.config.schema import Config
from baton.errors import ConfigError

SECTIONS = {section.name: section.type for section in msgspec.structs.fields(Config)}
KEYS = {f"{name}.{key.name}": key for name, section in SECTIONS.items() for key in msgspec.structs.fields(section)}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def flatten(config: Config) -> dict[str, Any]:
    """Every key, spelt `section.key`, with its value."""
    return {key: getattr(getattr(config, key.partition(".")[0]), field.name) for key, field in KEYS.items()}


def value_of(key: str, entry: Entry, spelt: str = "") -> Any:
    """What `entry` sets `key` to. `spelt` is the key's name in the file, if that differs."""
    field, name, text = KEYS[key], spelt or key, entry.value
    if text is None:
        return field.default
    if not isinstance(text, str):
        raise ConfigError(f"{entry.where}: {name} must be a single value")
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise ConfigError(f"{entry.where}: {name} has a character that is not UTF-8; save the file as UTF-8")
    declared = inspect.type_info(field.type)
    kinds = declared.types if isinstance(declared, inspect.UnionType) else (declared,)
    if any(isinstance(kind, inspect.StrType) for kind in kinds):
        meant: object = text
    else:
        word = text.strip().lower()
        if not word or (word in ("none", "null") and field.default is None):
            return field.default
        meant = word if any(word in _choices(kind) for kind in kinds) else _number_or_boolean(word)
    try:
        return msgspec.convert(meant, field.type, strict=False)
    except msgspec.ValidationError as error:
        expected = " or ".join(filter(None, map(_describe, kinds)))
        raise ConfigError(f"{entry.where}: {name} cannot be {text!r}: expected {expected or error}") from error


def unknown_key(entry: Entry, key: str, known: Iterable[str]) -> ConfigError:
    """A key of the same name in another section counts as nearer than any other spelling."""
    known = list(known)
    name = key.rpartition(".")[2].lower()
    namesakes = [each for each in known if each.rpartition(".")[2] == name]
    nearest = difflib.get_close_matches(key.lower(), namesakes or known, n=1, cutoff=0)[0]
    return ConfigError(f"{entry.where}: unknown key {key}; did you mean {nearest}?")


def _number_or_boolean(word: str) -> object:
    with suppress(ValueError):
        return int(word)
    with suppress(ValueError):
        number = float(word)
        if not math.isfinite(number):
            return []  # no key accepts a list; given the text, msgspec would accept "nan" or "inf" as a float
        return int(number) if number.is_integer() else number
    return _BOOLEANS.get(word, word)


def _choices(kind: inspect.Type) -> tuple[object, ...]:
    return kind.values if isinstance(kind, inspect.LiteralType) else ()


def _describe(kind: inspect.Type) -> str:
    match kind:
        case inspect.LiteralType():
            return f"one of {', '.join(map(str, kind.values))}"
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType() | inspect.FloatType():
            limits = {"above": kind.gt, "at least": kind.ge, "below": kind.lt, "at most": kind.le}
            bounds = [f"{words} {limit}" for words, limit in limits.items() if limit is not None]
            return ", ".join(["a whole number" if isinstance(kind, inspect.IntType) else "a number", *bounds])
    return ""
