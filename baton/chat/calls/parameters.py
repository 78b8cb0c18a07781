"""What a tool's schema says of each argument. Where strings have no quotes, only that tells "1" from 1."""

from typing import Any

from msgspec import Struct

from baton.chat.conversation import Function
from baton.chat.lark import search_regex
from baton.chat.schemas import (
    COMBINERS,
    JSON_TYPES,
    Branch,
    Schema,
    allowed_types,
    branches,
    listed_values,
    properties_of,
)

_NEEDS_JSON = {"format", "not", "if", *COMBINERS}  # a grammar can hold a string to these only when it is in quotes


class Values(Struct):
    """What one argument may be."""

    types: set[str] = set()
    listed: list[Any] = []  # by `enum` and `const`
    # The same again, by how a grammar has the model write it:
    texts: list[str] = []  # these strings, without quotes
    text_rules: list[list[str]] = []  # strings without quotes that match all the regexes of one of these lists
    json: list[Schema] = []
    quoted: bool = False  # whether `json` has strings


def tool_schema(function: Function) -> Schema:
    return function.get("parameters", {"properties": {}, "additionalProperties": False})


def outline(function: Function) -> Function:
    """The tool with only the names and types of its parameters, which any grammar can enforce."""
    parameters, root = Parameters(function, strict=False), tool_schema(function)
    names = (name for branch in branches(root, root) for part in branch for name in properties_of(part))
    properties = {name: {"type": sorted(parameters.values(name).types)} for name in dict.fromkeys(names)}
    required = [name for name in root.get("required", ()) if name in properties]
    return function | {"parameters": {"properties": properties, "required": required}}


def argument_schema(branch: Branch, name: str) -> Schema:
    """For an argument of this name, under one alternative of a tool's schema."""
    others = (True if "patternProperties" in part else part.get("additionalProperties", True) for part in branch)
    return {
        "allOf": [properties_of(part).get(name, other) for part, other in zip(branch, others, strict=True)] or [True]
    }


def argument_values(schema: Any, root: Schema, strict: bool) -> Values:
    """Unless `strict`, a string's pattern, length and format are passed over."""
    values = Values()
    for branch in branches(schema, root):
        types, listed = allowed_types(branch), listed_values(branch)
        values.types |= types
        values.listed += listed or ()
        if "string" in types:
            rules = _text_rules(branch) if strict else []
            if rules is None or (rules and listed):
                values.json.append({"allOf": [*branch, {"type": "string"}]})
                values.quoted = True
            elif listed:
                values.texts += [value for value in listed if isinstance(value, str)]
            else:
                values.text_rules.append(rules)
        if others := types - {"string"}:
            values.json.append({"allOf": [*branch, {"type": sorted(others)}]})
    return values


class Parameters:
    """Follows one call. An argument such as `kind` can settle which alternative of the schema the rest belong to."""

    def __init__(self, function: Function | None, strict: bool) -> None:
        self._root = tool_schema(function) if function else {}
        self._strict = strict
        self._branches = branches(self._root, self._root)

    def declares(self, name: str) -> bool:
        return any(name in properties_of(part) for branch in self._branches for part in branch)

    @property
    def takes_any_name(self) -> bool:
        parts = [part for branch in self._branches for part in branch]
        is_open = any(part.get("additionalProperties", False) is not False for part in parts)
        return is_open or not any("properties" in part or "additionalProperties" in part for part in parts)

    def values(self, name: str) -> Values:
        declaring = [branch for branch in self._branches if any(name in properties_of(part) for part in branch)]
        schemas = [argument_schema(branch, name) for branch in declaring or self._branches]
        values = argument_values(schemas[0] if len(schemas) == 1 else {"anyOf": schemas}, self._root, self._strict)
        return values if values.types else Values(set(JSON_TYPES))

    def narrow(self, name: str, value: Any) -> None:
        """Drops the alternatives that list other values for this argument."""

        def fits(branch: Branch) -> bool:
            schemas = (properties_of(part).get(name) for part in branch)
            listed = listed_values([schema for schema in schemas if isinstance(schema, dict)])
            return listed is None or value in listed

        self._branches = list(filter(fits, self._branches)) or self._branches


def _text_rules(branch: Branch) -> list[str] | None:
    """Regexes that together hold a string to the branch, or None if it takes JSON to do that."""
    rules = []
    for part in branch:
        if not _NEEDS_JSON.isdisjoint(part):
            return None
        if "pattern" in part:
            if (regex := search_regex(str(part["pattern"]))) is None:
                return None
            rules.append(regex)
        if "minLength" in part or "maxLength" in part:
            rules.append(f"(?s:.){{{part.get('minLength', 0)},{part.get('maxLength', '')}}}")
    return rules
