"""Writes grammars in llguidance's dialect of Lark. Each method returns an expression for use in a rule."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from baton.chat.schemas import Schema, properties_of, rewritten

MAX_GRAMMAR_CHARACTERS = 2**20
MAX_PROPERTIES = 5000  # in one schema; the time to compile an object grows with the square of its properties

ANYTHING = "(?s:.*)"
_BYTES = r"/[\x00-\xFE]*/"  # llguidance marks special tokens with 0xFF

# Given free whitespace, a weak model can pad its JSON until the token limit.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance refuses these keywords even at the values that rule nothing out, which schema generators often write.
_IDLE_KEYWORDS = {
    "propertyNames": ({"type": "string"}, {}, True),
    "uniqueItems": (False,),
    "unevaluatedProperties": (True,),
}
_LOOK_AROUND_OR_BACKREFERENCE = re.compile(r"\(\?<?[=!]|\\[1-9kbB]")
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
_REGEX_PIECE = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


class GrammarError(ValueError):
    """The message is written for the user."""


def any_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def check_property_count(schema: Schema) -> None:
    counts = []
    rewritten(schema, lambda each: counts.append(len(properties_of(each))))
    if sum(counts) > MAX_PROPERTIES:
        raise GrammarError(f"a schema has {sum(counts)} properties, and the limit is {MAX_PROPERTIES}")


def search_regex(pattern: str) -> str | None:
    """A schema's pattern may match anywhere. Returns a regex for the whole string, unless an anchor is in a group."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for piece in _REGEX_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(piece)
    whole = []
    for pieces in alternatives:
        pieces = pieces[1:] if pieces[:1] == ["^"] else [ANYTHING, *pieces]
        pieces = pieces[:-1] if pieces[-1:] == ["$"] else [*pieces, ANYTHING]
        if "^" in pieces or "$" in pieces:
            return None
        whole.append("".join(pieces))
    return "|".join(whole)


class Lark:
    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        """`special_tokens` are those that llguidance matches only by id, and never as text."""
        self.special_tokens = special_tokens
        self._special = re.compile(f"({'|'.join(map(re.escape, special_tokens)) or '(?!)'})")
        self._names: dict[str, str] = {}
        self._others: list[dict[str, Any]] = []  # grammars that are compiled with this one
        self._characters = 0

    def grammar(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *(name + definition for definition, name in self._names.items())])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._others]}) if self._others else lark

    def rule(self, body: str) -> str:
        return self._define("rule", f": {body}")

    def terminal(self, body: str) -> str:
        return self._define("TEXT", f": {body}")

    def text(self, text: str) -> str:
        """Exactly this text, in ordinary tokens."""
        return self._written(text).replace("\x7f", r"\u007f") if text else ""

    def one_text_of(self, texts: Collection[str]) -> str:
        choice = self.terminal(any_of(self.text(text) for text in dict.fromkeys(texts) if text)) if any(texts) else ""
        return f"{choice}?" if choice and "" in texts else choice

    def regex(self, regex: str) -> str:
        """As in a JSON schema, `\\d` and `\\w` are ASCII."""
        from llguidance import regex_to_lark

        self._written(regex)
        return f"/(?:{regex_to_lark(regex, 'dw')})/"

    def markup(self, text: str) -> str:
        """Exactly this text, with special tokens where it spells them."""
        pieces = enumerate(self._special.split(text))
        return " ".join(f"<[{self.special_tokens[piece]}]>" if odd % 2 else self.text(piece) for odd, piece in pieces)

    def any_bytes(self, without: str = "") -> str:
        """Ordinary tokens, which may stop in the middle of a character."""
        body = self._without(without, _BYTES) if without else _BYTES
        return self._other(f'%llguidance {{"allow_invalid_utf8": true}}\nstart: TEXT\nTEXT: {body}')

    def any_tokens_but(self, barred: Collection[int | None]) -> str:
        """`barred` are special tokens."""
        text, special = self.any_bytes(), sorted({*self.special_tokens.values()}.difference(barred))
        return f"{text} (<[{','.join(map(str, special))}]> {text})*" if special else text

    def text_without(self, marker: str, *rules: str) -> str:
        """Text that does not hold `marker`, and matches each of the terminals in `rules`."""
        return self.terminal(" & ".join([self._without(marker, f"/{ANYTHING}/"), *rules]))

    def text_through(self, marker: str, *rules: str) -> str:
        """`text_without`, and then the marker. A newline that begins the marker is not needed to rule it out."""
        before, *rest = self._special.split(marker, maxsplit=1)
        # One lexeme, since the lexer does not give back what a lexeme has taken.
        head = f"{self.text_without(marker.lstrip(chr(10)), *rules)} {self.text(before)}"
        if not rest:
            return self._define("rule", f"[lazy]: {head}")
        return " ".join([self.terminal(head), self.markup("".join(rest))])

    def json(self, schema: Schema, strict: bool) -> str:
        """Unless `strict`, keywords that llguidance cannot enforce are passed over."""
        return self.rule(f"%json {self._written(_for_llguidance(schema, strict))}")

    def check_enforceable(self, schema: Schema) -> None:
        """Makes compiling fail if llguidance could not hold JSON to the schema."""
        self._written(schema)
        self._others.append({"name": f"other_{len(self._others)}", "json_schema": _for_llguidance(schema, True)})

    def foreign(self, grammar: str) -> str:
        """A client's grammar, in Lark or GBNF."""
        from llguidance.gbnf_to_lark import gbnf_to_lark

        self._written(grammar)
        try:
            lark = gbnf_to_lark(grammar) if _GBNF_RULE.search(grammar) else grammar
        except Exception as error:  # the converter raises the base class
            raise GrammarError(f"it is not valid GBNF: {error}") from error
        return self._other(lark)

    def _without(self, marker: str, anything: str) -> str:
        return f"{anything} & ~({anything} {self.text(marker)} {anything})"

    def _other(self, lark: str) -> str:
        self._others.append({"name": f"other_{len(self._others)}", "lark_grammar": lark})
        return f"@{self._others[-1]['name']}"

    def _written(self, value: Any) -> str:
        """Whatever comes from a client passes here, so that an oversized grammar is given up early."""
        text = json.dumps(value, ensure_ascii=False)
        self._characters += len(text)
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise GrammarError(f"its grammar is over the limit of {MAX_GRAMMAR_CHARACTERS} characters")
        return text

    def _define(self, kind: str, definition: str) -> str:
        return self._names.setdefault(definition, f"{kind}_{len(self._names)}")


def _for_llguidance(schema: Schema, strict: bool) -> Schema:
    def rewrite(each: Schema) -> Schema:
        if not strict and _LOOK_AROUND_OR_BACKREFERENCE.search(str(each.get("pattern"))):
            del each["pattern"]
        return {keyword: value for keyword, value in each.items() if value not in _IDLE_KEYWORDS.get(keyword, ())}

    options = _JSON_LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
    return rewritten(schema, rewrite) | {"x-guidance": options}
