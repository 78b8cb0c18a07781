"""The JSON schema with which editors complete and check a file of settings."""

import json
from typing import Any

import msgspec

from baton.config.keys import SECTIONS
from baton.config.load import ANCHOR_PREFIX, SCHEMA_KEY


def json_schema() -> str:
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Baton settings",
        **_object({SCHEMA_KEY: {"type": "string"}} | {name: _section(kind) for name, kind in SECTIONS.items()}),
        "patternProperties": {f"^{ANCHOR_PREFIX}": {}},
    }
    return json.dumps(schema, indent=2) + "\n"


def _section(section: type[msgspec.Struct]) -> dict[str, Any]:
    fields = msgspec.structs.fields(section)
    return _object({field.name: msgspec.json.schema(field.type) | {"default": field.default} for field in fields})


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}  # null: left empty
