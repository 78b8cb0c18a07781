"""Writes the config.json that a `*_slice` module describes."""

import argparse
import json
from pathlib import Path
from typing import Any


def write_config(folder: Path, config: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_from_command_line(description: str | None, config: dict[str, Any]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    write_config(parser.parse_args().folder, config)
