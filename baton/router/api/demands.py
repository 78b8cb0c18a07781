"""Reads the fields that constrain a reply."""

from collections.abc import Collection
from typing import Any, Literal

from baton.errors import RequestError
from baton.router.api.fields import Fields


def read_response_format(request: Fields) -> dict[str, Any] | None:
    """The JSON schema that the content must follow. It is enforced with or without `strict`."""
    if "response_format" not in request:
        return None
    given = request.section("response_format")
    kind = given.require("type", Literal["text", "json_object", "json_schema"])
    schema = {"type": "object"} if kind == "json_object" else None
    if kind == "json_schema":
        described = given.section("json_schema")
        for label, label_kind in ("name", str), ("description", str), ("strict", bool):
            described.take(label, label_kind)
        schema = described.require("schema", dict)
        described.finish()
    given.finish()
    return schema


def read_tool_choice(request: Fields, tool_names: Collection[str]) -> tuple[str, str]:
    """The mode (none, auto or required), and the name of the one tool to call, if there is one."""
    given = request.take("tool_choice", Literal["none", "auto", "required"] | dict, "auto")
    if isinstance(given, str):
        if given == "required" and not tool_names:
            raise RequestError("tool_choice", "a call is required, but there are no tools")
        return given, ""
    choice = Fields(given, "tool_choice")
    function = choice.section("function")
    choice.finish({"type": "function"})
    name = function.require("name", str)
    function.finish()
    if name not in tool_names:
        raise RequestError(function.path("name"), "is not the name of any of the tools")
    return "required", name
