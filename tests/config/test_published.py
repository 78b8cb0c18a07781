"""The schema, the examples and the manual keep up with the settings."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from baton.cli.commands import app
from baton.config.document import Entry
from baton.config.keys import KEYS, value_of
from baton.config.load import load_config
from baton.config.schema import Config

ROOT = Path(__file__).parents[2]
SCHEMA = ROOT / "docs" / "config.schema.json"


def test_the_schema_is_current():
    printed = CliRunner().invoke(app, ["schema"]).stdout
    assert SCHEMA.read_text() == printed, "run: baton schema > docs/config.schema.json"
    sections = json.loads(printed)["properties"]
    assert {f"{name}.{key}" for name, body in sections.items() for key in body.get("properties", ())} == set(KEYS)


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.stem)
def test_an_example_loads_and_points_at_the_schema(example):
    assert isinstance(load_config(example), Config)
    pointer = example.read_text().partition("\n")[0].removeprefix("# yaml-language-server: $schema=")
    assert (example.parent / pointer).resolve() == SCHEMA.resolve()


def test_the_manual_has_every_key_with_its_default():
    """A row starts with a key and its default. ROLE stands for both kinds of worker."""
    manual = (ROOT / "docs" / "configuration.md").read_text().partition("\n## Keys")[2].partition("\n## ")[0]
    documented = {
        key.replace("ROLE", role): None if default in ("unset", "empty") else default.strip("`")
        for key, default in re.findall(r"^\| `(\w+\.\w+)` \| (.*?) \|", manual, re.MULTILINE)
        for role in ("prefill", "decode")
    }
    assert set(documented) == set(KEYS)
    for key, default in documented.items():
        expected = KEYS[key].default
        assert value_of(key, Entry("the manual", default)) == expected if default else expected in (None, ""), key
