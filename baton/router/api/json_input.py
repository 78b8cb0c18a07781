"""Decodes JSON from a client into data that holds no NaN, no lone surrogate and no deep nesting."""

import json
import math
import re
from typing import Any

import msgspec

from baton.errors import RequestError
from baton.router.api.limits import MAX_JSON_DEPTH

_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels"


def read_object(data: bytes | bytearray, field: str = "") -> dict[str, Any]:
    """`field` names the string that holds the JSON, unless that is the whole body."""
    name = field or "body"
    try:
        try:
            value, suspect = msgspec.json.decode(data), False
        except ValueError:
            # The slower parser accepts a byte order mark, and also NaN and surrogates, whose field we can then name.
            value, suspect = json.loads(data), True
    except RecursionError:
        raise RequestError(name, _TOO_DEEP) from None
    except ValueError as error:
        raise RequestError(name, f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError(name, "must be a JSON object")
    if data.count(b"[") + data.count(b"{") > MAX_JSON_DEPTH and _is_too_deep(value):
        raise RequestError(name, _TOO_DEEP)
    if suspect:
        _check_scalars(value, field)
    return value


def _is_too_deep(value: dict[str, Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


def _check_scalars(value: Any, path: str) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            _check_scalars(key, path or "body")
            _check_scalars(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if not isinstance(item, int):
                _check_scalars(item, f"{path}[{index}]")
    elif isinstance(value, float) and not math.isfinite(value):
        raise RequestError(path, "must be a finite number")
    elif isinstance(value, str) and _SURROGATE.search(value):
        raise RequestError(path, "holds a lone surrogate, which is not valid Unicode")
