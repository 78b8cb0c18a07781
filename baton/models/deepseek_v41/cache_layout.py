"""What DeepSeek-V4.1 caches, and how its layers find it."""

import torch
from torch import Tensor

from baton.cache.spec import CacheSpec, Field, Group
from baton.kernels.kv_cache.row_formats import FP4_E4M3, FP4_E8M0, FP8_E8M0
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.deepseek.cached_rows import CachedRows, if_native
from baton.models.deepseek_v41.config import V41Config

HISTORY = "history"
ENCODER_WINDOW = "encoder_window"
DECODER_WINDOW = "decoder_window"
DRAFT_WINDOW = "draft_window"
COMPRESSOR = "compressor"
ENGRAM_TOKENS = "engram.tokens"


def window_rows(config: V41Config, source: ModelSource, layer: int) -> CachedRows:
    return CachedRows(f"{config.layer_name(layer)}.window_rows", config.head_dim, if_native(source, FP8_E8M0))


def compressed_rows(config: V41Config, source: ModelSource, layer: int) -> CachedRows:
    """The long-range rows that `layer` reads, which are those of the latest full layer."""
    owner = _history_owner(config, layer)
    row_format = if_native(source, FP4_E4M3)
    return CachedRows(f"layers.{owner}.compressed_rows", config.head_dim, row_format, config.compress_ratios[owner])


def index_keys(config: V41Config, source: ModelSource, layer: int) -> CachedRows:
    owner = _history_owner(config, layer)
    row_format = if_native(source, FP4_E8M0)
    return CachedRows(f"layers.{owner}.index_keys", config.index_head_dim, row_format, config.compress_ratios[owner])


def pair_openers(config: V41Config, layer: int) -> Field:
    """The compressor's value and gate at every even position, side by side."""
    return Field(f"layers.{layer}.pair_openers", (2 * config.head_dim,), "float32", tokens_per_row=2)


def window_group(config: V41Config, layer: int) -> str:
    if config.is_draft_stage(layer):
        return DRAFT_WINDOW
    return ENCODER_WINDOW if layer < config.decoder_start else DECODER_WINDOW


def floors(batch: Batch, group: str) -> Tensor:
    """For each token, the position below which the group's window holds nothing."""
    return batch.window_floors if group == ENCODER_WINDOW else torch.maximum(batch.window_floors, batch.replay_floors)


def cache_spec(config: V41Config, source: ModelSource, *, drafts: bool = False) -> CacheSpec:
    window, replay = config.sliding_window, source.settings.decoder_replay

    def fields(kinds: list[CachedRows]) -> tuple[Field, ...]:
        return tuple(field for kind in kinds for field in kind.fields(source.dtype))

    def windows(layers: range) -> tuple[Field, ...]:
        return fields([window_rows(config, source, layer) for layer in layers])

    full_layers = config.kv_source_layer_ids
    history = [kind(config, source, layer) for layer in full_layers for kind in (compressed_rows, index_keys)]
    encoder = (*windows(range(config.decoder_start)), Field(ENGRAM_TOKENS, (), "int32"))
    decoder = () if source.encoder_only else windows(range(config.decoder_start, config.num_hidden_layers))
    openers = tuple(pair_openers(config, layer) for layer in full_layers if config.compress_ratios[layer] == 2)
    groups = (
        Group(HISTORY, "history", fields(history)),
        Group(ENCODER_WINDOW, "window", encoder, lookback=max(window, config.engram_max_ngram_size) - 1),
        Group(DECODER_WINDOW, "window", decoder, lookback=window - 1, private=replay),
        Group(DRAFT_WINDOW, "window", windows(config.draft_stages) if drafts else (), lookback=window, private=replay),
        Group(COMPRESSOR, "window", openers, stride=2),
    )
    block_tokens = source.settings.block_tokens or min(256, max(8, 1 << (window - 1).bit_length()))
    rebuilds = source.settings.encoder_replay
    return CacheSpec(
        block_tokens,
        tuple(group for group in groups if group.fields),
        replay_tail=window if replay else 0,
        rebuild_tokens=window if rebuilds else 0,
        rebuild_lead=config.engram_max_ngram_size // 2 * 2 if rebuilds else 0,  # n - 1 ids, in whole compressor pairs
    )


def _history_owner(config: V41Config, layer: int) -> int:
    return max(owner for owner in config.kv_source_layer_ids if owner <= layer)
