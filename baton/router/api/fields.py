"""Reads a request object field by field, so that each error names its field and none goes unread."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from baton.errors import RequestError


class Fields:
    """A null field counts as absent."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise RequestError(path, "must be an object")
        self._unread = {name: item for name, item in value.items() if item is not None}
        self._path = path

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def path(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        if name not in self._unread:
            return default
        try:
            return msgspec.convert(self._unread.pop(name), kind)
        except msgspec.ValidationError as error:
            problem, _, place = str(error).partition(" - at `$")
            raise RequestError(self.path(name) + place.rstrip("`"), problem[0].lower() + problem[1:]) from None

    def require(self, name: str, kind: Any) -> Any:
        if name not in self._unread:
            raise RequestError(self.path(name), "is required")
        return self.take(name, kind)

    def section(self, name: str) -> "Fields":
        return Fields(self._unread.pop(name, {}), self.path(name))

    def sections(self, name: str, limit: int) -> list["Fields"]:
        items = self.take(name, list, [])
        if len(items) > limit:
            raise RequestError(self.path(name), f"has {len(items)} items, and the limit is {limit}")
        return [Fields(item, f"{self.path(name)}[{index}]") for index, item in enumerate(items)]

    def finish(self, neutral: Mapping[str, Any] = {}) -> None:
        """Refuse what is left, except unsupported options at the value that changes nothing."""
        for name, value in self._unread.items():
            if name not in neutral:
                raise RequestError(self.path(name), "is not a supported field")
            if value != neutral[name]:
                raise RequestError(self.path(name), f"is not supported, except as {json.dumps(neutral[name])}")
