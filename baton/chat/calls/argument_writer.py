"""Writes a call's arguments as a JSON object while they arrive, each with the type that its schema gives it."""

import json

from baton.chat.calls.loose_json import quote, repair
from baton.chat.calls.parameters import Parameters, Values
from baton.chat.calls.scanner import Write

CONTAINERS = {"{": "object", "[": "array"}

_WRAPPER_NAMES = ("arguments", "parameters", "args", "input")
_TYPES_BY_FIRST_CHARACTER = CONTAINERS | {'"': "string", "t": "boolean", "f": "boolean", "n": "null"}
_MAX_SCALAR = 40  # characters; longer text is a string where a string will do


class ArgumentWriter:
    """Some models wrap the arguments in a second object. One that may be such a wrapper is withheld to the end."""

    def __init__(self, parameters: Parameters, write: Write) -> None:
        self.parameters = parameters
        self.names: set[str] = set()
        self._write = write
        self._withheld: list[str] = []  # the possible wrapper's key, and then its value

    def expects(self, name: str) -> bool:
        return name not in self.names and self.parameters.declares(name)

    def begin(self, name: str) -> Values:
        """Starts an argument, whose value `write` then takes as JSON."""
        self.flush()
        key, parameters = f"{', ' if self.names else '{'}{quote(name)}: ", self.parameters
        if not self.names and name in _WRAPPER_NAMES and not (parameters.declares(name) or parameters.takes_any_name):
            self._withheld = [key]
        else:
            self._write(key)
        self.names.add(name)
        return parameters.values(name)

    def write(self, text: str) -> None:
        (self._withheld.append if self._withheld else self._write)(text)

    def unwrapped(self) -> str | None:
        """The object inside the only argument, if that is a wrapper."""
        inner = json_object("".join(self._withheld[1:])) if self._withheld else None
        if inner is not None:
            self._withheld, self.names = [], set()
        return inner

    def flush(self) -> None:
        withheld, self._withheld = self._withheld, []
        self._write("".join(withheld))

    def close(self) -> None:
        self.flush()
        self._write("}" if self.names else "{}")


class TextValue:
    """An argument that is written as plain text. It streams from the moment that it can only be a string."""

    def __init__(self, writer: ArgumentWriter, name: str, values: Values, said_string: bool | None) -> None:
        """`said_string` is what the model has marked the value as, in formats that have such a mark."""
        self._writer, self._name, self._values, self._said_string = writer, name, values, said_string
        self._pieces: list[str] = []
        self._length = 0
        self._first = ""  # character, not counting whitespace
        self._streaming = False

    def add(self, text: str) -> None:
        if self._streaming:
            self._writer.write(quote(text)[1:-1])
            return
        self._pieces.append(text)
        self._length += len(text)
        self._first = self._first or text.lstrip()[:1]
        if self._can_only_be_a_string():
            self.abandon()

    def abandon(self) -> None:
        """Writes what has arrived as a string that is still open."""
        if not self._streaming:
            self._streaming = True
            self._writer.write(quote("".join(self._pieces))[:-1])

    def end(self) -> None:
        if self._streaming:
            self._writer.write('"')
            return
        typed = self._typed("".join(self._pieces))
        self._writer.write(typed)
        if self._values.listed and typed[0] not in CONTAINERS:
            self._writer.parameters.narrow(self._name, json.loads(typed, parse_int=float))

    def _can_only_be_a_string(self) -> bool:
        values = self._values
        if "string" not in values.types or values.listed or self._said_string is False:
            return False
        if self._said_string or (values.types == {"string"} and not values.quoted):
            return True
        may_be_long_json = CONTAINERS.get(self._first) in values.types or (self._first == '"' and values.quoted)
        return bool(self._first) and self._length > _MAX_SCALAR and not may_be_long_json

    def _typed(self, text: str) -> str:
        values, said_string = self._values, self._said_string
        may_be_string = "string" in values.types
        if (may_be_string and said_string) or (text in values.texts and said_string is None):
            return quote(text)
        if (as_json := repair(text)) is None:
            return quote(text)
        kind = _type_of(as_json)
        if said_string is False:
            is_json = kind in values.types or kind == "null" or not may_be_string
        elif kind == "string":
            is_json = values.quoted and said_string is None
        else:
            is_json = kind in values.types or not (may_be_string or said_string)
        return as_json if is_json else quote(text)


def json_object(value: str) -> str | None:
    """`value` is valid JSON. Returns it if it is an object, or the object that it holds if it is a string."""
    if value.startswith('"'):
        value = repair(json.loads(value)) or ""
    return value if value.startswith("{") else None


def _type_of(valid_json: str) -> str:
    number = "integer" if valid_json.lstrip("-").isdigit() else "number"
    return _TYPES_BY_FIRST_CHARACTER.get(valid_json[0], number)
