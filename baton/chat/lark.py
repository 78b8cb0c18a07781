"""Writes grammars in llguidance's dialect of Lark. Each method returns an expression for use in a rule."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

MAX_GRAMMAR_CHARACTERS = 2**20
MAX_PROPERTIES = 5000  # in one schema; the time to compile an object grows with the square of its properties

_ANYTHING = "/(?s:.*)/"
# Given free whitespace, a weak model can pad its JSON until the token limit.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class GrammarError(ValueError):
    """The message is written for the user."""


def any_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def check_property_count(schema: dict[str, Any]) -> None:
    count = 0
    pending: list[Any] = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and isinstance(node.get("properties"), dict):
            count += len(node["properties"])
        children = node.values() if isinstance(node, dict) else node
        pending += (child for child in children if isinstance(child, dict | list))
    if count > MAX_PROPERTIES:
        raise GrammarError(f"a schema has {count} properties, and the limit is {MAX_PROPERTIES}")


class Lark:
    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        """`special_tokens` are those that llguidance matches only by id, and never as text."""
        self._special_tokens = special_tokens
        self._special = re.compile(f"({'|'.join(map(re.escape, special_tokens)) or '(?!)'})")
        self._names: dict[str, str] = {}
        self._characters = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(name + definition for definition, name in self._names.items())])

    def rule(self, body: str) -> str:
        return self._define("rule", f": {body}")

    def text(self, text: str) -> str:
        """Exactly this text, in ordinary tokens."""
        return self._written(text).replace("\x7f", r"\u007f") if text else ""

    def markup(self, text: str) -> str:
        """Exactly this text, with special tokens where it spells them."""
        pieces = enumerate(self._special.split(text))
        return " ".join(f"<[{self._special_tokens[piece]}]>" if odd % 2 else self.text(piece) for odd, piece in pieces)

    def text_without(self, marker: str) -> str:
        return self._define("TEXT", f": {_ANYTHING} & ~({_ANYTHING} {self.text(marker)} {_ANYTHING})")

    def text_through(self, marker: str, after: str = "") -> str:
        """Any text up to the first `marker`, and the marker. The text must end with `after`."""
        before, *rest = self._special.split(marker, maxsplit=1)
        # One lexeme, since the lexer does not give back what a lexeme has taken.
        head = f"{self.text_without(marker)} {self.text(after + before)}"
        if not rest:
            return self._define("rule", f"[lazy]: {head}")
        return " ".join([self._define("TEXT", f": {head}"), self.markup("".join(rest))])

    def json(self, schema: dict[str, Any], strict: bool) -> str:
        """Unless `strict`, keywords that llguidance cannot enforce are passed over."""
        options = _JSON_LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
        return self.rule(f"%json {self._written(schema | {'x-guidance': options})}")

    def _written(self, value: Any) -> str:
        """Whatever comes from a client passes here, so that an oversized grammar is given up early."""
        text = json.dumps(value, ensure_ascii=False)
        self._characters += len(text)
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise GrammarError(f"its grammar is over the limit of {MAX_GRAMMAR_CHARACTERS} characters")
        return text

    def _define(self, kind: str, definition: str) -> str:
        return self._names.setdefault(definition, f"{kind}_{len(self._names)}")
