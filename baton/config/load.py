"""Reads a Config from a YAML file and overrides. Every error names its key, and its line if it has one."""

import difflib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec
import yaml

from baton.config.schema import Config
from baton.errors import ConfigError

SECTIONS = {section.name: section.type for section in msgspec.structs.fields(Config)}
KEYS = {f"{name}.{key.name}": key for name, section in SECTIONS.items() for key in msgspec.structs.fields(section)}
_NULL = "tag:yaml.org,2002:null"


def load_config(path: Path | None = None, overrides: Iterable[str] = ()) -> Config:
    """Later overrides, each spelt `section.key=value`, win over earlier ones and over the file."""
    values: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
    for where, key, node in [*(_file_entries(path) if path else ()), *map(_override_entry, overrides)]:
        if key not in KEYS:
            raise _unknown(where, key, KEYS)
        section, name = key.split(".")
        values[section][name] = _convert(where, key, node)
    return Config(**{name: SECTIONS[name](**keys) for name, keys in values.items()})


def as_overrides(config: Config) -> list[str]:
    """The overrides from which `load_config` makes this config."""
    values = ((key, getattr(getattr(config, key.partition(".")[0]), field.name)) for key, field in KEYS.items())
    return [override(key, value) for key, value in values if value != KEYS[key].default]


def override(key: str, value: object) -> str:
    return f"{key}={json.dumps(value, ensure_ascii=False)}"


def _file_entries(path: Path) -> Iterator[tuple[str, str, yaml.Node]]:
    try:
        content = path.read_bytes()
        if path.suffix.lower() == ".json":
            content = content.replace(b"\t", b" ")  # JSON is YAML, but for its tabs
        root = yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    for where, section, body in _mapping(path, root, "the file"):
        if section not in SECTIONS:
            raise _unknown(where, section, [*SECTIONS, *KEYS])
        for where, name, node in _mapping(path, body, section):
            yield where, f"{section}.{name}", node


def _mapping(path: Path, node: yaml.Node | None, what: str) -> Iterator[tuple[str, str, yaml.Node]]:
    if node is None or node.tag == _NULL:
        return
    if not isinstance(node, yaml.MappingNode):
        raise ConfigError(f"{path}, line {node.start_mark.line + 1}: {what} must hold `key: value` lines")
    written = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
    try:
        yaml.SafeLoader("").flatten_mapping(node)  # expands `<<: *anchor`
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    for key, value in node.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if written.count(key.value) > 1:
            raise ConfigError(f"{where}: {key.value} appears twice in {what}")
        yield where, str(key.value), value


def _override_entry(text: str) -> tuple[str, str, yaml.Node]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ConfigError(f"--set {text}: expected KEY=VALUE")
    try:
        node = yaml.compose(value or "null", yaml.SafeLoader)
    except yaml.YAMLError:
        node = None
    return (
        "--set",
        key.strip(),
        node if isinstance(node, yaml.ScalarNode) else yaml.ScalarNode("tag:yaml.org,2002:str", value),
    )


def _convert(where: str, key: str, node: yaml.Node) -> Any:
    field = KEYS[key]
    if not isinstance(node, yaml.ScalarNode):
        raise ConfigError(f"{where}: {key} must be a single value")
    if node.tag == _NULL:
        return field.default
    try:
        value = node.value if field.type is str else yaml.SafeLoader("").construct_object(node)
        return msgspec.convert(value, field.type, strict=False)
    except (ValueError, yaml.YAMLError) as error:
        choices = [
            choice
            for kind in (field.type, *get_args(field.type))
            if get_origin(kind) is Literal
            for choice in get_args(kind)
        ]
        problem = f"expected one of {', '.join(map(str, choices))}" if choices else str(error)
        raise ConfigError(f"{where}: {key} cannot be {node.value!r}: {problem}") from error


def _unknown(where: str, key: str, known: Iterable[str]) -> ConfigError:
    known = list(known)
    if key in known:
        section, name = key.split(".")
        return ConfigError(f"{where}: in a file, write {key} as `{name}:` indented under `{section}:`")
    nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
    return ConfigError(f"{where}: unknown key {key}; did you mean {nearest}?")
