"""Builds the model that a folder's config.json names."""

import importlib
from dataclasses import dataclass

import torch
import xxhash
from msgspec import json

from baton.config.schema import NO_SPECULATION, ModelConfig, SpeculationConfig
from baton.errors import CheckpointError, ConfigError
from baton.hub import model_folder, read_json
from baton.models.base import Model, ModelSource
from baton.models.weights import Checkpoint, Progress, RandomWeights, Weights

# model_type -> the package under baton.models whose `model.build(source)` makes it
FAMILIES = {
    "llama": "dense",
    "qwen2": "dense",
    "qwen3": "dense",
    "qwen3_5": "deltanet",
    "qwen3_5_text": "deltanet",
    "qwen3_5_moe": "deltanet",
    "qwen3_5_moe_text": "deltanet",
    "qwen3_next": "deltanet",
    "deepseek_v41": "deepseek_v41",
    "deepseek_v41_text": "deepseek_v41",
}
_COSMETIC_KEYS = ("_name_or_path", "transformers_version")


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    device: torch.device
    max_length: int
    fingerprint: dict[str, str]  # workers may exchange KV only if these are equal


def load_model(
    settings: ModelConfig,
    speculation: SpeculationConfig = NO_SPECULATION,
    *,
    encoder_only: bool = False,
    gpu: int = 0,
    progress: Progress = lambda fraction: None,
) -> LoadedModel:
    device = _choose_device(settings, gpu)
    dtype = _choose_dtype(settings, device)
    from_checkpoint = settings.weights == "checkpoint"
    folder = model_folder(settings.name, with_weights=from_checkpoint)
    config = read_json(folder / "config.json")
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise CheckpointError(
            f"config.json: model_type {config.get('model_type')!r} is not one of {', '.join(sorted(FAMILIES))}"
        )
    weights: Weights = Checkpoint(folder, device, progress) if from_checkpoint else RandomWeights(device)
    source = ModelSource(folder, config, weights, settings, device, dtype, speculation, encoder_only)
    model: Model = importlib.import_module(f"baton.models.{family}.model").build(source)
    if settings.max_length and settings.max_length > model.max_length:
        raise ConfigError(f"model.max_length: {settings.max_length} is past the model's limit of {model.max_length}")
    spec = model.cache_spec
    for field in (field for group in spec.groups for field in group.fields):
        if spec.block_tokens % field.tokens_per_row or field.block_bytes(spec.block_tokens) % 4:
            raise ConfigError(f"model.block_tokens: {spec.block_tokens} is too small for the cache's {field.name}")
    fingerprint = {
        "weights": weights.digest(),
        "config.json": _digest({key: value for key, value in config.items() if key not in _COSMETIC_KEYS}),
        "model.dtype": str(dtype).removeprefix("torch."),
        "model.kv_cache": settings.kv_cache,
        "model.block_tokens": str(spec.block_tokens),
        "model.decoder_replay": str(spec.replay_tail > 0).lower(),
        "cache layout": _digest(spec),
    }
    return LoadedModel(model, device, settings.max_length or model.max_length, fingerprint)


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.encode(value, order="sorted"))


def _choose_device(settings: ModelConfig, gpu: int) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if gpu >= torch.cuda.device_count():
        raise ConfigError(f"model.device: GPU {gpu} was asked for, but torch sees {torch.cuda.device_count()}")
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def _choose_dtype(settings: ModelConfig, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    # Most CPUs emulate bfloat16, several times slower than float32.
    return torch.bfloat16 if device.type == "cuda" else torch.float32
