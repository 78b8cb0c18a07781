"""Reads a Config from a file and overrides. Every error names its key, and its line if it has one."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from baton.config import tensorrt_llm
from baton.config.document import Entry, read_document, read_scalar
from baton.config.keys import KEYS, SECTIONS, flatten, unknown_key, value_of
from baton.config.schema import Config
from baton.errors import ConfigError

SCHEMA_KEY = "$schema"  # how a JSON file names its schema
ANCHOR_PREFIX = "x-"  # of top-level keys that only hold anchors
_THRESHOLD_KEYS = {"policy.max_local_prefill_tokens", "policy.remote_without_match"}


def load_config(path: Path | None = None, overrides: Iterable[str] = ()) -> Config:
    """Later overrides, each spelt `section.key=value`, win over earlier ones and over the file."""
    values = file_values(path) if path else {}
    for text in overrides:
        key, equals, value = text.partition("=")
        if not equals:
            raise ConfigError(f"--set {text}: expected KEY=VALUE")
        values[key.strip()] = _checked(key.strip(), read_scalar("--set", value))
    if values.keys() & _THRESHOLD_KEYS:
        values.setdefault("policy.type", "threshold")
    sections: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
    for key, value in values.items():
        section, name = key.split(".")
        sections[section][name] = value
    return Config(**{name: SECTIONS[name](**keys) for name, keys in sections.items()})


def load_with_policy_file(path: Path | None, overrides: list[str]) -> Config:
    """Like `load_config`, with the policy of `policy.file` between the file and the overrides.

    Where nothing sets `policy.file`, it becomes `path`, unless that is a pipe.
    """
    config = load_config(path, overrides)
    if not config.policy.file:
        followed = str(path.absolute()) if path and path.is_file() else ""
        return replace(config, policy=replace(config.policy, file=followed))
    if path and path.absolute() == Path(config.policy.file):
        return config
    values = file_values(Path(config.policy.file)).items()
    policy = [override(key, value) for key, value in values if key.startswith("policy.") and key != "policy.file"]
    return load_config(path, [*policy, *overrides])


def as_overrides(config: Config) -> list[str]:
    """The overrides from which `load_config` makes this config. The policy is spelt out, so that no file changes it."""
    values = flatten(config).items()
    return [override(key, value) for key, value in values if value != KEYS[key].default or key.startswith("policy.")]


def override(key: str, value: object) -> str:
    return f"{key}={json.dumps(value, ensure_ascii=False)}"


def file_values(path: Path) -> dict[str, Any]:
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
