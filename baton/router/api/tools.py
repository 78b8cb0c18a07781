"""The tools of a request, whichever API declared them, and what the request says about calling them."""

import json
import secrets
from collections.abc import Collection
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton.chat.conversation import Function
from baton.errors import RequestError
from baton.router.api.fields import Fields

ToolName = Annotated[str, Meta(pattern=r"^[\w.:/-]+\Z", max_length=256)]


class ToolChoice(Struct, frozen=True):
    mode: Literal["none", "auto", "required"] = "auto"
    allowed: frozenset[str] = frozenset()  # empty allows every tool
    one_call: bool = False


def read_function(tool: Fields, schema_field: str = "parameters") -> Function:
    """A tool's name, description and schema, with the keys in one order whichever API they came by."""
    function: Function = {"name": tool.require("name", ToolName)}
    if "description" in tool:
        function["description"] = tool.take("description", str)
    if schema_field in tool:
        function["parameters"] = read_parameters(tool, schema_field)
    return function


def read_parameters(tool: Fields, field: str) -> dict[str, Any]:
    parameters = tool.take(field, dict, {})
    schema = Fields(parameters, tool.path(field))
    schema.take("type", Literal["object"])
    schema.take("properties", dict[str, dict | bool])
    schema.take("required", list[str])
    return {keyword: value for keyword, value in parameters.items() if value is not None}


def add_function(functions: dict[str, Function], function: Function, field: str) -> None:
    if function["name"] in functions:
        raise RequestError(field, "another tool has this name")
    functions[function["name"]] = function


def known_tool(name: str, names: Collection[str], field: str) -> str:
    if name not in names:
        raise RequestError(field, "is not the name of any of the tools")
    return name


def new_call_id(prefix: str = "call") -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def definition_text(function: Function) -> str:
    """How a tool that is loaded in mid-conversation is shown to the model."""
    return f"<function>{json.dumps(function, ensure_ascii=False)}</function>"
