"""Writes the config.json that a `*_slice` module describes."""

import argparse
import json
from pathlib import Path
from typing import Any

FP8_IN_TILES_OF_128 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "scale_fmt": "ue8m0",
}


def write_config(folder: Path, config: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_from_command_line(description: str | None, config: dict[str, Any]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    write_config(parser.parse_args().folder, config)
