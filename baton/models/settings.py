"""Tells the user of each `model.*` and `speculation.*` setting that cannot take effect."""

import logging

from msgspec.structs import asdict

from baton.config.schema import ModelConfig, SpeculationConfig
from baton.errors import ConfigError

logger = logging.getLogger(__name__)

# Any other key takes effect only in a family that lists it in `honoured_settings`. Changing `kv_cache` or
# `decoder_replay` turns an approximation off, which also holds in a family that lacks the approximation.
_FOR_EVERY_FAMILY = {"name", "device", "dtype", "weights", "max_length", "block_tokens", "kv_cache", "decoder_replay"}
# The router and the scheduler act on these too, so a family that ignored them would give wrong replies.
_BOUNDED_REPLAY = {"encoder_replay", "replay_on_generation"}
_ROW_FORMATS = {"attention_rows", "index_rows"}


def check_model_settings(settings: ModelConfig, model_type: str, honoured: set[str]) -> None:
    for key, value in _changed(settings).items():
        if key in _FOR_EVERY_FAMILY:
            continue
        if key in _BOUNDED_REPLAY and key not in honoured:
            raise ConfigError(f"model.{key} is set, but model.name {settings.name} has no bounded replay")
        if key not in honoured:
            logger.warning("model.%s=%s has no effect: this %s model offers no such choice", key, value, model_type)
        elif key in _ROW_FORMATS and settings.kv_cache != "native":
            logger.warning("model.%s=%s has no effect: model.kv_cache is %s", key, value, settings.kv_cache)


def check_speculation_settings(speculation: SpeculationConfig, drafts: int) -> None:
    """`drafts` is the number that a step verifies."""
    if drafts:
        return
    reason = "the checkpoint has no draft model (speculation.method=ngram needs none)"
    if speculation.method == "none":
        reason = "speculation.method is none"
    for key, value in _changed(speculation).items():
        if key != "method":
            logger.warning("speculation.%s=%s has no effect: %s", key, value, reason)


def _changed(section: ModelConfig | SpeculationConfig) -> dict[str, str]:
    defaults = asdict(type(section)())
    return {key: str(value).lower() for key, value in asdict(section).items() if value != defaults[key]}
