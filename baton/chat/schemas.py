"""Takes JSON schemas apart. They come from clients, so any keyword may hold anything."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
Branch = list[Schema]  # one alternative of a schema, as parts that must all hold

JSON_TYPES = frozenset({"string", "number", "integer", "boolean", "null", "array", "object"})
COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")

_MAX_EXPANSION = 2048  # references can loop or multiply; past this much work a part keeps its combiners
_PYTHON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_TYPE_NAMES = {name: name for name in JSON_TYPES} | _PYTHON_TYPES | {"NoneType": "null"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_DATA = {"const", "enum", "default", "examples"}


def branches(schema: Any, root: Schema) -> list[Branch]:
    """The schema's alternatives, through `$ref`, `allOf`, `anyOf` and `oneOf`. References point into `root`."""
    done: list[Branch] = []
    pending: list[tuple[Branch, list[Any]]] = [([], [schema])]
    room = _MAX_EXPANSION
    while pending:
        parts, unread = pending.pop()
        while unread and unread[-1] is not False:
            if not isinstance(part := unread.pop(), dict):
                continue
            keyword = next((keyword for keyword in COMBINERS if keyword in part), "")
            members = _members(part, keyword, root)
            is_choice = keyword in ("anyOf", "oneOf")
            cost = len(part) + len(members) * (1 + len(parts) + len(unread) if is_choice else 1)
            if not members or cost > room:
                parts.append(part)
                continue
            room -= cost
            siblings = {name: value for name, value in part.items() if name != keyword}
            if is_choice:
                pending += [([*parts], [*unread, members[rank], siblings]) for rank in range(len(members) - 1, 0, -1)]
            unread += [*(members[:1] if is_choice else reversed(members)), siblings]
        if not unread:
            done.append(parts)
    return done


def allowed_types(branch: Branch) -> frozenset[str]:
    """Where "number" is among them, so is "integer"."""
    types = JSON_TYPES
    for part in branch:
        given = part.get("type")
        names = {_TYPE_NAMES.get(str(name), "") for name in (given if isinstance(given, list) else [given])}
        if "" not in names:
            types &= names | {"integer" if "number" in names else "", "null" if part.get("nullable") is True else ""}
    if (listed := listed_values(branch)) is not None:
        types &= {"integer" if _is_whole(value) else _TYPE_NAMES[type(value).__name__] for value in listed}
    return types


def listed_values(branch: Branch) -> list[Any] | None:
    """What `enum` and `const` allow, if the branch has either."""
    lists = [part["enum"] for part in branch if isinstance(part.get("enum"), list)]
    lists += [[part["const"]] for part in branch if "const" in part]
    if not lists:
        return None
    others = [set(map(repr, other)) for other in lists[1:]]
    return [value for value in lists[0] if all(repr(value) in other for other in others)]


def rewritten(schema: Any, rewrite: Callable[[Schema], Any]) -> Any:
    """A copy with `rewrite` applied to every subschema, innermost first. Property names and data are left alone."""
    if isinstance(schema, list):
        return [rewritten(item, rewrite) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            copy[keyword] = {name: rewritten(item, rewrite) for name, item in value.items()}
        else:
            copy[keyword] = value if keyword in _DATA else rewritten(value, rewrite)
    return rewrite(copy)


def properties_of(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _members(schema: Schema, keyword: str, root: Schema) -> list[Any]:
    value = schema.get(keyword)
    if keyword != "$ref":
        return value if isinstance(value, list) else []
    if not isinstance(value, str) or value.split("/")[0] != "#":
        return []
    target: Any = root
    for step in unquote(value).split("/")[1:]:
        if isinstance(target, list):
            target = {str(rank): item for rank, item in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return [] if target is None else [target]


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()
