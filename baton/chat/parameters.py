"""Takes a tool's schema apart, for syntaxes that write each argument as an element and strings without quotes."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from baton.chat.conversation import Function
from baton.chat.lark import GrammarError, Lark

Schema = dict[str, Any]

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "x-guidance"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_JSON_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_MAX_BRANCHES = 512  # references can loop or multiply; what is left unexpanded is written as JSON
_ROOT = "#/$defs/parameters"


class Values(Struct):
    """What one parameter may be."""

    root: Schema  # the tool's parameters
    any_text: bool = False
    texts: list[str] = []
    others: list[Schema] = []  # written as JSON

    def schema(self) -> Schema:
        """One for all of `others`, which carries along what their references point to."""
        schema = {"anyOf": self.others}
        moved = _with_moved_references(schema)
        return schema if moved == schema else moved | {"$defs": {"parameters": _with_moved_references(self.root)}}


def parameter_values(schema: Any, root: Schema, strict: bool) -> Values:
    """A string with a pattern or a length is among `others` if `strict`, since only JSON can be held to those."""
    values, pending, room = Values(root), [schema], _MAX_BRANCHES
    while pending:
        branch = _keywords(pending.pop())
        if 0 < len(alternatives := _alternatives(branch, root)) <= room:
            pending += alternatives
            room -= len(alternatives)
        elif texts := _listed_texts(branch, room):
            values.texts += texts
            room -= len(texts)
        elif branch.get("type") == "string" and (len(branch) == 1 or not strict):
            values.any_text = True
        else:
            values.others.append(branch)
    return values


def parameters_grammar(lark: Lark, function: Function, strict: bool, element: Callable[[str, Values], str]) -> str:
    """The parameters in the order declared. `element` writes one from its name, which is empty if any will do."""
    root = function.get("parameters", {"additionalProperties": False})
    if strict and (unknown := _keywords(root).keys() - _OBJECT_KEYWORDS):
        raise GrammarError(f"{function['name']}: {min(unknown)} cannot be enforced at the top of a tool's parameters")
    required = dict.fromkeys(root.get("required", ()), True)
    properties = root.get("properties", {})
    elements = []
    for name, schema in (properties | {name: True for name in required if name not in properties}).items():
        if not name or not set(name).isdisjoint('"<>\n'):
            raise GrammarError(f"{function['name']}: this model cannot write the parameter name {name!r}")
        if schema is not False:
            values = parameter_values(schema, root, strict)
            elements.append(f"({element(name, values)}){'' if name in required else '?'}")
    if not elements and not strict and root.get("additionalProperties") is not False:
        return f"({element('', parameter_values(True, root, strict))})*"
    return " ".join(elements)


def _keywords(schema: Any) -> Schema:
    if not isinstance(schema, dict):
        return {} if schema is True else {"allOf": [schema]}
    return {keyword: value for keyword, value in schema.items() if keyword not in _ANNOTATIONS}


def _alternatives(schema: Schema, root: Schema) -> list[Any]:
    kinds = schema.get("type") if schema else _JSON_TYPES
    if isinstance(kinds, list) and len(kinds) <= len(_JSON_TYPES):
        return [schema | {"type": kind} for kind in kinds]
    if schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list):
        return schema["anyOf"]
    if schema.keys() == {"$ref"} and str(schema["$ref"]).startswith("#/"):
        target: Any = root
        for step in schema["$ref"].split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return [target] if target else []
    return []


def _listed_texts(schema: Schema, room: int) -> list[str]:
    if schema.get("type", "string") != "string" or schema.keys() - {"type"} not in ({"enum"}, {"const"}):
        return []
    listed = schema["enum"] if "enum" in schema else [schema["const"]]
    if not isinstance(listed, list) or len(listed) > room:
        return []
    texts = [value for value in listed if isinstance(value, str)]
    return texts if "type" in schema or len(texts) == len(listed) else []


def _with_moved_references(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_moved_references(item) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _with_moved_references(item) for key, item in value.items()}
    if isinstance(target := value.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = _ROOT + target[1:]
    return moved
