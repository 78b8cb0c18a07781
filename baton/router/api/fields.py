"""Reads a request object field by field, so that each error names its field."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from baton.errors import RequestError
from baton.router.api.ignored_fields import log_ignored

_MAX_PROBLEM_LENGTH = 160  # msgspec quotes the value that it rejects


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
            problem = problem[0].lower() + problem[1:_MAX_PROBLEM_LENGTH]
            raise RequestError(self.path(name) + place.rstrip("`"), problem) from None

    def peek(self, name: str, default: Any = None) -> Any:
        """The value as it was sent, which stays unread."""
        return self._unread.get(name, default)

    def require(self, name: str, kind: Any) -> Any:
        if name not in self._unread:
            raise RequestError(self.path(name), "is required")
        return self.take(name, kind)

    def section(self, name: str) -> "Fields":
        return Fields(self._unread.pop(name, {}), self.path(name))

    def sections(self, name: str, limit: int) -> Iterator["Fields"]:
        return each_object(self.take(name, list, []), self.path(name), limit)

    def finish(self, unsupported: Mapping[str, Any] = {}) -> None:
        """Refuse the unread fields that `unsupported` names, and ignore the others.

        `unsupported` gives each name the value that asks for nothing, or None if only false or an empty value does.
        """
        unread, self._unread = self._unread, {}
        for name, neutral in unsupported.items():
            value = unread.pop(name, neutral)
            if neutral is None and not (value is None or value is False or value in ("", [], {})):
                raise RequestError(self.path(name), "is not supported here")
            if neutral is not None and value != neutral:
                raise RequestError(self.path(name), f"is not supported, except as {json.dumps(neutral)}")
        if unread:
            log_ignored(unread, self._path)


def each_object(items: list[Any], path: str, limit: int | None = None) -> Iterator[Fields]:
    if limit is not None and len(items) > limit:
        raise RequestError(path, f"has {len(items)} items, and the limit is {limit}")
    return (Fields(item, f"{path}[{index}]") for index, item in enumerate(items))
