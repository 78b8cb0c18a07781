"""Reads the arguments of a call in a conversation's history. A model wrote them, so they may be anything."""

from typing import Any

import msgspec

_MAX_DEPTH = 64
_COMPLETIONS = ("", '"}', "}", '"]}', "]}", '"}]}', "}]}", '"}}', "}}")  # what a call that was cut off may lack


def read_arguments(text: str) -> dict[str, Any]:
    """Formats can write only objects, so other text is kept whole, as the value of `arguments`."""
    if text.strip() in ("", "null", "[]", '""'):
        return {}
    for completion in _COMPLETIONS:
        try:
            value = msgspec.json.decode(text + completion)
        except (ValueError, RecursionError):
            continue
        if isinstance(value, str):  # encoded twice
            return read_arguments(value)
        if isinstance(value, dict) and _is_shallow(value):
            return value
    return {"arguments": text}


def _is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for each in children for child in each if isinstance(child, dict | list)]
        if not level:
            return True
    return False
