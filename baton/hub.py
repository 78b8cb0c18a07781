"""Finds a model's files, in a folder or on the Hugging Face hub."""

import glob
import json
from pathlib import Path
from typing import Any

from baton.errors import CheckpointError

_SMALL_FILES = [
    "config.json",
    "hf_quant_config.json",
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "*.jinja",
]
_INDEX = "model.safetensors.index.json"


def model_folder(name: str, *, with_weights: bool) -> Path:
    """The folder `name` if there is one, or else a download of the hub repository of that name."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if name.startswith((".", "/", "~")):
        raise CheckpointError(f"model.name: {name} is not a folder")
    if not with_weights:
        return _download(name, _SMALL_FILES)
    folder = _download(name, [*_SMALL_FILES, _INDEX])
    # An index may name any file, such as mtp.safetensors.
    files = {*weight_map(folder).values()} or {"model.safetensors"}
    return _download(name, sorted(map(glob.escape, files)), revision=folder.name)


def weight_map(folder: Path) -> dict[str, str]:
    """The file of each tensor, or nothing for a checkpoint without an index."""
    if not (index := folder / _INDEX).exists():
        return {}
    listed = read_json(index).get("weight_map")
    if not (listed and isinstance(listed, dict) and all(isinstance(file, str) for file in listed.values())):
        raise CheckpointError(f"{index} has no weight_map")
    return listed


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and folders do without it

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub client raises its own errors and those of its HTTP library
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"model.name: {name} is not a folder, and the hub did not supply it: {reason}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content
