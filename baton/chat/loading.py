"""Reads what a checkpoint's folder says about text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.chat.conversation import ChatFormat
from baton.chat.deepseek_v41.format import DeepSeekV41Format
from baton.chat.template import TemplateFormat
from baton.chat.tokenizer import Tokenizer
from baton.errors import CheckpointError
from baton.hub import read_json

# Families that ship no template, by model_type.
_CODED_FORMATS = {"deepseek_v41": DeepSeekV41Format, "deepseek_v41_text": DeepSeekV41Format}


@dataclass(frozen=True)
class ModelText:
    eos_token_ids: frozenset[int]
    tokenizer: Tokenizer | None = None
    chat_format: ChatFormat | None = None


def load_model_text(folder: Path) -> ModelText:
    config = read_json(folder / "config.json")
    eos = _eos_ids(config, folder / "config.json")
    eos |= _eos_ids(_read_optional(folder / "generation_config.json"), folder / "generation_config.json")
    if not (folder / "tokenizer.json").exists():
        return ModelText(frozenset(eos))

    settings = _read_optional(folder / "tokenizer_config.json")
    named_tokens = _named_tokens(_read_optional(folder / "special_tokens_map.json")) | _named_tokens(settings)
    coded_format = _CODED_FORMATS.get(str(config.get("model_type")))
    tokenizer = Tokenizer(folder / "tokenizer.json", settings, coded_format.markers if coded_format else ())
    if "eos_token" in named_tokens and (token := tokenizer.pipeline.token_to_id(named_tokens["eos_token"])) is not None:
        eos.add(token)

    chat_format: ChatFormat | None = None
    if coded_format:
        chat_format = coded_format(tokenizer)
    elif template := _find_template(folder, settings):
        chat_format = TemplateFormat(*template, tokenizer, named_tokens)
    return ModelText(frozenset(eos), tokenizer, chat_format)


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


def _find_template(folder: Path, settings: dict[str, Any]) -> tuple[str, Path] | None:
    path = folder / "chat_template.jinja"
    if path.exists():
        try:
            return path.read_text(encoding="utf-8-sig"), path
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {path}: {error}") from error
    path = folder / "tokenizer_config.json"
    template = settings.get("chat_template")
    if template is None:
        return None
    for entry in template if isinstance(template, list) else [{"name": "default", "template": template}]:
        if isinstance(entry, dict) and entry.get("name") == "default" and isinstance(entry.get("template"), str):
            return entry["template"], path
    raise CheckpointError(f'{path}: chat_template must be a string, or a list with a template named "default"')
