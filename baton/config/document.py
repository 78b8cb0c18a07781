"""Reads a YAML or JSON file as a tree of text, in which every value knows its line."""

import json
from dataclasses import dataclass
from pathlib import Path

import yaml

from baton.errors import ConfigError

MAX_FILE_BYTES = 1 << 20
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


@dataclass(frozen=True)
class Entry:
    """Scalars stay text, so that the key's type decides what they mean, and not their quotes."""

    where: str
    value: "str | list[Entry] | dict[str, Entry] | None"

    def children(self, name: str) -> "dict[str, Entry]":
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise ConfigError(f"{self.where}: {name} must hold `key: value` lines")
        return self.value


def read_document(path: Path) -> dict[str, Entry]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, too large for a file of settings")
    text = content.decode(json.detect_encoding(content), "replace")
    spaced = text.expandtabs().replace("\N{NO-BREAK SPACE}", " ")  # YAML refuses these as indentation
    try:
        documents = [node for node in yaml.compose_all(spaced, yaml.SafeLoader) if node.tag != _NULL]
        if len(documents) > 1:
            raise ConfigError(f"{_where(path, documents[1])}: a second document starts here; remove the `---` above it")
        return _Tree(path).entry(documents[0], documents[0]).children("the file") if documents else {}
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        tabs = "; indent with spaces or with tabs, not both" if "\n\t" in text and "\n " in text else ""
        raise ConfigError(f"{path}{line}: not valid YAML or JSON: {error.problem}{context}{tabs}") from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not text: {str(error).splitlines()[0]}") from error
    except RecursionError as error:
        raise ConfigError(f"{path} is nested too deeply, or has an anchor that contains itself") from error


def read_scalar(where: str, text: str) -> Entry:
    """One value from a command line. It is taken as written, unless it is null or in quotes."""
    try:
        node = yaml.compose(text or "null", yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError):
        node = None
    if isinstance(node, yaml.ScalarNode) and (node.style or node.tag == _NULL):
        return Entry(where, node.value if node.style else None)
    return Entry(where, text.strip())


def _where(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


class _Tree:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._built: dict[yaml.Node, list[Entry] | dict[str, Entry]] = {}  # shared, so nested aliases stay small

    def entry(self, key: yaml.Node, node: yaml.Node) -> Entry:
        where = _where(self._path, key)
        if isinstance(node, yaml.ScalarNode):
            return Entry(where, None if node.tag == _NULL else node.value)
        if node not in self._built:
            is_list = isinstance(node, yaml.SequenceNode)
            self._built[node] = [self.entry(item, item) for item in node.value] if is_list else self._mapping(node)
        return Entry(where, self._built[node])

    def _mapping(self, node: yaml.Node) -> dict[str, Entry]:
        merged: dict[str, Entry] = {}
        own: dict[str, Entry] = {}
        for key, value in node.value:
            entry = self.entry(key, value)
            if not isinstance(key, yaml.ScalarNode):
                raise ConfigError(f"{entry.where}: a key must be a name")
            if key.tag == _MERGE:
                for source in entry.value if isinstance(entry.value, list) else [entry]:
                    merged = source.children("what `<<` merges") | merged
            elif key.value in own:
                raise ConfigError(f"{entry.where}: {key.value} appears twice")
            else:
                own[key.value] = entry
        return merged | own
