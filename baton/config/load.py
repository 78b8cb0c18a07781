"""Reads a Config from a file and overrides. Every error names its key, and its line if it has one."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from baton.config import tensorrt_llm
from baton.config.document import Entry, read_document, read_scalar
from baton.config.keys import KEYS, SECTIONS, unknown_key, value_of
from baton.config.schema import Config
from baton.errors import ConfigError

SCHEMA_KEY = "$schema"  # how a JSON file names its schema
ANCHOR_PREFIX = "x-"  # of top-level keys that only hold anchors


def load_config(path: Path | None = None, overrides: Iterable[str] = ()) -> Config:
    """Later overrides, each spelt `section.key=value`, win over earlier ones and over the file."""
    values = _file_values(path) if path else {}
    for text in overrides:
        key, equals, value = text.partition("=")
        if not equals:
            raise ConfigError(f"--set {text}: expected KEY=VALUE")
        values[key.strip()] = _checked(key.strip(), read_scalar("--set", value))
    sections: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
    for key, value in values.items():
        section, name = key.split(".")
        sections[section][name] = value
    return Config(**{name: SECTIONS[name](**keys) for name, keys in sections.items()})


def as_overrides(config: Config) -> list[str]:
    """The overrides from which `load_config` makes this config."""
    values = ((key, getattr(getattr(config, key.partition(".")[0]), field.name)) for key, field in KEYS.items())
    return [override(key, value) for key, value in values if value != KEYS[key].default]


def override(key: str, value: object) -> str:
    return f"{key}={json.dumps(value, ensure_ascii=False)}"


def _file_values(path: Path) -> dict[str, Any]:
    document = {
        name: entry
        for name, entry in read_document(path).items()
        if name != SCHEMA_KEY and not name.startswith(ANCHOR_PREFIX)
    }
    if tensorrt_llm.recognises(document):
        return tensorrt_llm.translate(path, document)
    values = {}
    for section, body in document.items():
        if section in KEYS:
            parent, name = section.split(".")
            raise ConfigError(f"{body.where}: in a file, write {section} as `{name}:` indented under `{parent}:`")
        if section not in SECTIONS:
            raise unknown_key(body, section, SECTIONS if isinstance(body.value, dict) else [*SECTIONS, *KEYS])
        for name, entry in body.children(section).items():
            values[f"{section}.{name}"] = _checked(f"{section}.{name}", entry)
    return values


def _checked(key: str, entry: Entry) -> Any:
    if key not in KEYS:
        raise unknown_key(entry, key, KEYS)
    return value_of(key, entry)
