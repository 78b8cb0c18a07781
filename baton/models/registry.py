"""Builds the model that a folder's config.json names."""

import dataclasses
import importlib
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import xxhash
from msgspec import json
from msgspec.structs import replace

from baton.config.schema import GPU_SHARE, NO_SPECULATION, ModelConfig, SpeculationConfig
from baton.distributed.device import choose_device
from baton.distributed.process_group import ONE_RANK, Ranks
from baton.distributed.sharding_plan import ShardingPlan
from baton.errors import CheckpointError, ConfigError
from baton.hub import model_folder, read_json
from baton.kernels import hardware
from baton.models.base import Model, ModelSource
from baton.models.loading.listing import META, ListedWeights
from baton.models.loading.memory_estimate import WeightEstimate, room_for_weights
from baton.models.loading.weights import Checkpoint, Progress, RandomWeights, Weights
from baton.models.quantization.config import with_modelopt_file
from baton.models.settings import check_model_settings, check_speculation_settings

# model_type -> the package under baton.models with `sharding.plan`, `model.honoured_settings` and `model.build`
FAMILIES = {
    "llama": "dense",
    "qwen2": "dense",
    "qwen3": "dense",
    "qwen3_moe": "qwen3_moe",
    "gpt_oss": "gpt_oss",
    "qwen3_5": "deltanet",
    "qwen3_5_text": "deltanet",
    "qwen3_5_moe": "deltanet",
    "qwen3_5_moe_text": "deltanet",
    "qwen3_next": "deltanet",
    "deepseek_v3": "deepseek_v32",
    "deepseek_v32": "deepseek_v32",
    "glm_moe_dsa": "glm_moe_dsa",
    "glm5_next": "glm5_next",
    "glm5_next_text": "glm5_next",
    "deepseek_v4": "deepseek_v4",
    "deepseek_v41": "deepseek_v41",
    "deepseek_v41_text": "deepseek_v41",
}
_COSMETIC_KEYS = ("_name_or_path", "transformers_version")


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    folder: Path
    device: torch.device
    max_length: int
    speculation: SpeculationConfig
    encoder_only: bool
    fingerprint: dict[str, str]  # workers may exchange KV only if they agree on the keys that both have
    ranks: Ranks
    files: dict[Path, str]  # of weights: the `file_identity` of each before it was read

    @property
    def drafts(self) -> int:
        """The most that a round verifies for one sequence."""
        return self.speculation.drafts(self.model.drafter.tokens if self.model.drafter else 0)

    @property
    def draft_reach(self) -> int:
        """How many positions a round may write, from its anchor's on."""
        return self.drafts and max(1 + self.drafts, self.model.drafter.reach if self.model.drafter else 0)


def load_model(
    settings: ModelConfig,
    speculation: SpeculationConfig = NO_SPECULATION,
    *,
    encoder_only: bool = False,
    gpu: int = 0,
    ranks: Ranks = ONE_RANK,
    memory_fraction: float | None = None,
    host_cache_bytes: int = 0,
    progress: Progress = lambda fraction: None,
) -> LoadedModel:
    device = choose_device(settings, gpu)
    hardware.check_card(device)
    dtype = _choose_dtype(settings, device)
    from_checkpoint = settings.weights == "checkpoint"
    folder = model_folder(settings.name, with_weights=from_checkpoint)
    config = _read_config(folder)
    weights: Weights = Checkpoint(folder, device, progress, ranks) if from_checkpoint else RandomWeights(device)
    stored = weights.stored.values() if isinstance(weights, Checkpoint) else ()
    files = {path: file_identity(path) for path in {each.path for each in stored}}
    source = ModelSource(
        folder, config, weights, settings, device, dtype, speculation, encoder_only, ranks, host_cache_bytes
    )
    plan = _check_and_plan(source)
    hardware.warn_if_hopper_kernels_are_off(device)
    plan.check(ranks)
    if isinstance(weights, Checkpoint):
        estimate = WeightEstimate(plan, weights.stored, dtype, on_cpu=device.type == "cpu")
        estimate.check(ranks, room_for_weights(device, memory_fraction or GPU_SHARE))
    model: Model = _module(config, "model").build(source)
    weights.finish(plan.why_unused)
    _check_sizes(settings, model)
    fingerprint = _fingerprint(source, model)
    max_length = settings.max_length or model.max_length
    loaded = LoadedModel(model, folder, device, max_length, speculation, encoder_only, fingerprint, ranks, files)
    if not encoder_only:  # the encoder half never drafts, and leaves these settings to the decode workers
        check_speculation_settings(speculation, loaded.drafts)
    return loaded


def file_identity(path: Path) -> str:
    """It changes whenever the file is written to or replaced."""
    status = path.stat()
    return f"{path.resolve()} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def estimate_weights(settings: ModelConfig, speculation: SpeculationConfig) -> WeightEstimate:
    """What the model would take on GPUs, from its config.json alone. It makes the same checks as `load_model`."""
    folder, weights = model_folder(settings.name, with_weights=False), ListedWeights()
    settings = replace(settings, weights="random")
    config, dtype = _read_config(folder), _choose_dtype(settings, torch.device("cuda"))
    source = ModelSource(folder, config, weights, settings, META, dtype, speculation)
    plan = _check_and_plan(source)

    def build(ranks: Ranks) -> None:
        in_place = replace(settings, lookup_tables="mapped")  # so that no table is allocated
        _check_sizes(
            settings, _module(config, "model").build(dataclasses.replace(source, settings=in_place, ranks=ranks))
        )

    return WeightEstimate(plan, weights.list_tensors(plan, build), dtype)


def _read_config(folder: Path) -> dict[str, Any]:
    config = with_modelopt_file(read_json(folder / "config.json"), folder)
    if str(config.get("model_type")) not in FAMILIES:
        raise CheckpointError(
            f"config.json: model_type {config.get('model_type')!r} is not one of {', '.join(sorted(FAMILIES))}"
        )
    sections = [each for each in (config, config.get("text_config")) if isinstance(each, dict)]
    if any(each.get("is_causal") is False for each in sections):  # transformers honours it in every family
        raise CheckpointError("config.json: is_causal is supported only when true")
    return config


def _module(config: dict[str, Any], name: str) -> ModuleType:
    return importlib.import_module(f"baton.models.{FAMILIES[config['model_type']]}.{name}")


def _check_and_plan(source: ModelSource) -> ShardingPlan:
    honoured = _module(source.config, "model").honoured_settings(source)
    check_model_settings(source.settings, source.config["model_type"], honoured)
    plan: ShardingPlan = _module(source.config, "sharding").plan(source)
    plan.unused.update(source.quantization.unused)
    return plan


def _check_sizes(settings: ModelConfig, model: Model) -> None:
    spec = model.cache_spec
    if settings.max_length and settings.max_length > model.max_length:
        raise ConfigError(f"model.max_length: {settings.max_length} is past the model's limit of {model.max_length}")
    for field in (field for group in spec.groups for field in group.fields):
        if spec.block_tokens % field.tokens_per_row or field.block_bytes(spec.block_tokens) % 4:
            raise ConfigError(f"model.block_tokens: {spec.block_tokens} is too small for the cache's {field.name}")


def _fingerprint(source: ModelSource, model: Model) -> dict[str, str]:
    """What workers must agree on to exchange KV, with the keys that best explain a mismatch first.

    With replay on the generation side, private groups and the draft model never travel.
    """
    settings, spec = source.settings, model.cache_spec
    keys = ("weights", "kv_cache", "attention_rows", "index_rows", "state_dtype", "encoder_replay")
    fingerprint = {f"model.{key}": str(getattr(settings, key)).lower() for key in (*keys, "replay_on_generation")}
    fingerprint |= {
        "model.decoder_replay": str(spec.replay_tail > 0).lower(),
        "model.dtype": str(source.dtype).removeprefix("torch."),
        "model.block_tokens": str(spec.block_tokens),
        "config.json": _digest({key: value for key, value in source.config.items() if key not in _COSMETIC_KEYS}),
    }
    if settings.replay_on_generation:
        spec = replace(spec, groups=tuple(group for group in spec.groups if not group.private))
    else:
        fingerprint["speculation.method"] = "the checkpoint's draft model" if model.drafter else "no draft model"
    fingerprint["the cache layout"] = _digest(spec)
    return fingerprint | {f"tensor {name}": digest for name, digest in source.weights.digests().items()}


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.encode(value, order="sorted"))


def _choose_dtype(settings: ModelConfig, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    # Most CPUs emulate bfloat16, several times slower than float32.
    return torch.bfloat16 if device.type == "cuda" else torch.float32
