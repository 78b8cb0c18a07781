"""Reads what a checkpoint's folder says about text."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from baton.chat.conversation import ChatFormat
from baton.chat.deepseek.base import DeepSeekFormat
from baton.chat.deepseek.formats import V4Format, V32Format, V41Format
from baton.chat.deepseek.images import image_layout
from baton.chat.harmony.format import HarmonyFormat
from baton.chat.harmony.tokens import CHANNEL, REPLY_ENDS
from baton.chat.image_layout import ImageLayout
from baton.chat.sampling_defaults import read_sampling_defaults
from baton.chat.template import TemplateFormat
from baton.chat.tokenizer import Tokenizer
from baton.chat.vocabulary import Vocabulary
from baton.errors import CheckpointError
from baton.hub import read_json

# Families that ship no template, by model_type.
_CODED_FORMATS: dict[str, type[DeepSeekFormat]] = {
    "deepseek_v32": V32Format,
    "deepseek_v4": V4Format,
    "deepseek_v41": V41Format,
    "deepseek_v41_text": V41Format,
}
_DIGEST_SAMPLE = (
    "It's  12345.6 o'clock,\r\n\n\tsaid McNab_2 (cafe\u0301, café, \ufb01n):  7 数字 🙂!\n    if a<=b: pass  "
)


@dataclass(frozen=True)
class ModelText:
    eos_token_ids: frozenset[int]
    tokenizer: Tokenizer | None = None
    chat_format: ChatFormat | None = None
    image_layout: ImageLayout | None = None
    sampling_defaults: dict[str, float] = field(default_factory=dict)


def load_model_text(folder: Path, *, with_chat: bool = True) -> ModelText:
    """Without chat, it takes half the time, and has no chat format or image layout."""
    config = read_json(folder / "config.json")
    generation_config = _read_optional(folder / "generation_config.json")
    eos = _eos_ids(config, folder / "config.json") | _eos_ids(generation_config, folder / "generation_config.json")
    defaults = read_sampling_defaults(generation_config, folder / "generation_config.json")
    if not (folder / "tokenizer.json").exists():
        return ModelText(frozenset(eos), sampling_defaults=defaults)

    settings = _read_optional(folder / "tokenizer_config.json")
    named_tokens = _named_tokens(_read_optional(folder / "special_tokens_map.json")) | _named_tokens(settings)
    coded_format = _CODED_FORMATS.get(str(config.get("model_type")))
    vocabulary = Vocabulary(folder / "tokenizer.json", settings)
    tokenizer = Tokenizer(vocabulary, (coded_format or TemplateFormat).markers)
    templates = None if coded_format else _find_templates(folder, settings)
    is_harmony = templates is not None and CHANNEL in templates[0]["default"]
    # gpt-oss's config.json does not list the token that ends a call.
    ends = filter(None, [named_tokens.get("eos_token"), *(REPLY_ENDS if is_harmony else ())])
    eos |= {token for token in map(tokenizer.pipeline.token_to_id, ends) if token is not None}

    chat_format: ChatFormat | None = None
    layout = None
    if with_chat and coded_format:
        chat_format = coded_format(vocabulary)
        try:
            layout = image_layout(config, tokenizer)
        except ValueError as error:
            raise CheckpointError(f"{folder / 'config.json'}: in the vision settings: {error}") from error
    elif with_chat and templates:
        chat_format = (HarmonyFormat if is_harmony else TemplateFormat)(*templates, vocabulary, named_tokens)
    return ModelText(frozenset(eos), tokenizer, chat_format, layout, defaults)


def tokenizer_digest(folder: Path) -> str:
    """Equal for tokenizers that tokenise alike, however they were saved. Empty for a folder without a tokenizer."""
    if not (folder / "tokenizer.json").exists():
        return ""
    vocabulary = Vocabulary(folder / "tokenizer.json", _read_optional(folder / "tokenizer_config.json"))
    # Each version of the library saves normalizers and pre-tokenizers in its own way, so they count by what they do.
    sample = Tokenizer(vocabulary).encode(_DIGEST_SAMPLE)
    content = msgspec.json.encode([sorted(vocabulary.pieces.items()), vocabulary.merges(), sample])
    return hashlib.sha256(content).hexdigest()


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
