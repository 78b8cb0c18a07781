"""Reads the fields that give a reply's content a form: an API's own JSON schema, and vLLM's extensions."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from baton.chat.constraints import Constraints
from baton.errors import RequestError
from baton.router.api.fields import Fields
from baton.router.api.json_input import read_object

ANY_OBJECT = {"type": "object"}

_KINDS = ("json", "regex", "choice", "grammar")
_Text = Annotated[str, Meta(min_length=1)]
_Choices = Annotated[tuple[str, ...], Meta(min_length=1)]


class OutputFormat(Struct, frozen=True):
    constraints: Constraints = Constraints()
    field: str = ""  # the request field that asked for it


def read_output_format(request: Fields, schema: dict[str, Any] | None, schema_field: str) -> OutputFormat:
    """`schema` is what the API's own field, `schema_field`, has asked for."""
    formats = [_read_kind(request, f"guided_{kind}", kind) for kind in _KINDS if f"guided_{kind}" in request]
    if "structured_outputs" in request:
        formats += _read_structured_outputs(request.section("structured_outputs"))
    if schema is not None:
        formats.append(OutputFormat(Constraints(schema=schema), schema_field))
    if len(formats) > 1:
        raise RequestError(formats[0].field, f"cannot be used together with {formats[1].field}")
    return formats[0] if formats else OutputFormat()


def _read_structured_outputs(given: Fields) -> list[OutputFormat]:
    formats = [_read_kind(given, kind, kind) for kind in _KINDS if kind in given]
    if given.take("json_object", bool):
        formats.append(OutputFormat(Constraints(schema=ANY_OBJECT), given.path("json_object")))
    given.finish(dict.fromkeys(("structural_tag", "whitespace_pattern", "disable_additional_properties")))
    if not formats:
        raise RequestError("structured_outputs", f"must have one of {', '.join(_KINDS)} and json_object")
    return formats


def _read_kind(owner: Fields, name: str, kind: str) -> OutputFormat:
    field = owner.path(name)
    match kind:
        case "json":
            schema = owner.require(name, dict | str)
            constraints = Constraints(schema=read_object(schema.encode(), field) if isinstance(schema, str) else schema)
        case "regex":
            constraints = Constraints(regex=owner.require(name, _Text))
        case "choice":
            constraints = Constraints(choice=owner.require(name, _Choices))
        case _:
            constraints = Constraints(grammar=owner.require(name, _Text))
    return OutputFormat(constraints, field)
