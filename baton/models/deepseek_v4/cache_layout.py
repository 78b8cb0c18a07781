"""What DeepSeek-V4 caches."""

from baton.cache.spec import CacheSpec, Field, Group
from baton.kernels.kv_cache.row_formats import FP4_E8M0, FP4_HADAMARD, FP8_HADAMARD, FP8_WITH_TAIL
from baton.models.base import ModelSource
from baton.models.deepseek.cached_rows import CachedRows, if_native, plain_dtype
from baton.models.deepseek_v4.config import INDEXED_RATIO, V4Config

HISTORY = "history"
WINDOW = "window"
DRAFT_WINDOW = "draft_window"
LAST_HIDDEN = "trail"
# Blocks are small, because windows are kept and sent in whole blocks, and a position of the compressor's pending inputs
# takes 80 times the bytes of a position of history.
_DEFAULT_BLOCK_TOKENS = 64


def block_tokens(source: ModelSource) -> int:
    return source.settings.block_tokens or _DEFAULT_BLOCK_TOKENS


def window_group(config: V4Config, layer: int) -> str:
    return DRAFT_WINDOW if layer in config.draft_stages else WINDOW


def window_rows(config: V4Config, source: ModelSource, layer: int) -> CachedRows:
    row_format = None if source.settings.attention_rows == "bf16" else FP8_WITH_TAIL
    return CachedRows(f"{config.layer_name(layer)}.window_rows", config.head_dim, if_native(source, row_format))


def history_rows(config: V4Config, source: ModelSource, layer: int) -> list[CachedRows]:
    """A layer's compressed rows and, if it has an indexer, their keys.

    Every block has at least one row. If a group's tokens fill several blocks, only the last one's is used.
    """
    settings, ratio = source.settings, config.compress_ratios[layer]
    row_format = {"bf16": None, "fp4": FP4_E8M0}.get(settings.attention_rows, FP8_WITH_TAIL)
    key_format = FP8_HADAMARD if settings.index_rows == "fp8" else FP4_HADAMARD
    tokens = min(ratio, block_tokens(source))
    rows = CachedRows(f"layers.{layer}.compressed_rows", config.head_dim, if_native(source, row_format), tokens)
    keys = CachedRows(f"layers.{layer}.index_keys", config.index_head_dim, if_native(source, key_format), tokens)
    return [rows, keys] if ratio == INDEXED_RATIO else [rows]


def pending_group(ratio: int) -> str:
    return f"pending_{ratio}"


def pending_inputs(config: V4Config, layer: int) -> Field:
    """Each position's values and gates, until no unfinished row needs them."""
    indexed = config.compress_ratios[layer] == INDEXED_RATIO
    width = 2 * (config.head_dim + config.index_head_dim) if indexed else config.head_dim
    return Field(f"layers.{layer}.pending_inputs", (2 * width,), "float32")


def cache_spec(
    config: V4Config, source: ModelSource, *, dspark: bool = False, last_hidden: Field | None = None
) -> CacheSpec:
    """`last_hidden` is given if there is an MTP layer, which needs each token's last hidden state."""
    layers, window = config.num_hidden_layers, config.sliding_window
    compressed = {layer: ratio for layer, ratio in enumerate(config.compress_ratios) if ratio}

    def fields(kinds: list[CachedRows]) -> tuple[Field, ...]:
        return tuple(field for kind in kinds for field in kind.fields(plain_dtype(source)))

    def windows(layers: range) -> tuple[Field, ...]:
        return fields([window_rows(config, source, layer) for layer in layers])

    def pending(ratio: int) -> Group:
        inputs = tuple(pending_inputs(config, layer) for layer in compressed if compressed[layer] == ratio)
        return Group(pending_group(ratio), "window", inputs, ratio if ratio == INDEXED_RATIO else 0, stride=ratio)

    history = [kind for layer in compressed for kind in history_rows(config, source, layer)]
    groups = (
        Group(HISTORY, "history", fields(history)),
        Group(WINDOW, "window", windows(range(layers + 1 if last_hidden else layers)), lookback=window - 1),
        *map(pending, sorted(set(compressed.values()))),
        Group(DRAFT_WINDOW, "window", windows(config.draft_stages) if dspark else (), lookback=window),
        Group(LAST_HIDDEN, "window", (last_hidden,) if last_hidden else (), lookback=1),
    )
    return CacheSpec(
        block_tokens(source),
        tuple(group for group in groups if group.fields),
        indivisible_tokens=config.vision_max_n_token if config.vision else 0,
    )
