"""Reads what a checkpoint's folder says about text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.chat.conversation import ChatFormat
from baton.chat.deepseek.base import DeepSeekFormat
from baton.chat.deepseek.formats import V4Format, V32Format, V41Format
from baton.chat.deepseek.images import image_layout
from baton.chat.image_layout import ImageLayout
from baton.chat.template import TemplateFormat
from baton.chat.tokenizer import Tokenizer
from baton.errors import CheckpointError
from baton.hub import read_json

# Families that ship no template, by model_type.
_CODED_FORMATS: dict[str, type[DeepSeekFormat]] = {
    "deepseek_v32": V32Format,
    "deepseek_v4": V4Format,
    "deepseek_v41": V41Format,
    "deepseek_v41_text": V41Format,
}


@dataclass(frozen=True)
class ModelText:
    eos_token_ids: frozenset[int]
    tokenizer: Tokenizer | None = None
    chat_format: ChatFormat | None = None
    image_layout: ImageLayout | None = None


def load_model_text(folder: Path) -> ModelText:
    config = read_json(folder / "config.json")
    eos = _eos_ids(config, folder / "config.json")
    eos |= _eos_ids(_read_optional(folder / "generation_config.json"), folder / "generation_config.json")
    if not (folder / "tokenizer.json").exists():
        return ModelText(frozenset(eos))

    settings = _read_optional(folder / "tokenizer_config.json")
    named_tokens = _named_tokens(_read_optional(folder / "special_tokens_map.json")) | _named_tokens(settings)
    coded_format = _CODED_FORMATS.get(str(config.get("model_type")))
    tokenizer = Tokenizer(folder / "tokenizer.json", settings, (coded_format or TemplateFormat).markers)
    if "eos_token" in named_tokens and (token := tokenizer.pipeline.token_to_id(named_tokens["eos_token"])) is not None:
        eos.add(token)

    if coded_format:
        try:
            return ModelText(frozenset(eos), tokenizer, coded_format(tokenizer), image_layout(config, tokenizer))
        except ValueError as error:
            raise CheckpointError(f"{folder / 'config.json'}: in the vision settings: {error}") from error
    templates = _find_templates(folder, settings)
    return ModelText(frozenset(eos), tokenizer, templates and TemplateFormat(*templates, tokenizer, named_tokens))


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _eos_ids(config: dict[str, Any], origin: Path) -> set[int]:
    declared = config.get("eos_token_id")
    tokens = [] if declared is None else declared if isinstance(declared, list) else [declared]
    if any(type(token) is not int for token in tokens):
        raise CheckpointError(f"{origin}: eos_token_id must be an integer or a list of integers")
    nested = config.get("text_config")
    return set(tokens) | (_eos_ids(nested, origin) if isinstance(nested, dict) else set())


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and its like, each saved as a string or as an object with `content`."""
    spellings = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: spelling for name, spelling in spellings.items() if isinstance(spelling, str)}


def _find_templates(folder: Path, settings: dict[str, Any]) -> tuple[dict[str, str], Path] | None:
    """By name, with one called "default"."""
    path = folder / "chat_template.jinja"
    if path.exists():
        try:
            return {"default": path.read_text(encoding="utf-8-sig")}, path
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {path}: {error}") from error
    path = folder / "tokenizer_config.json"
    given = settings.get("chat_template")
    if given is None:
        return None
    templates = {
        str(entry.get("name")): entry["template"]
        for entry in (given if isinstance(given, list) else [{"name": "default", "template": given}])
        if isinstance(entry, dict) and isinstance(entry.get("template"), str)
    }
    if "default" not in templates:
        raise CheckpointError(f'{path}: chat_template must be a string, or a list with a template named "default"')
    return templates, path
