"""The attention sublayer: a sliding window, plus a selection of compressed long-range rows."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from baton.errors import CheckpointError
from baton.kernels.rms_norm import rms_norm
from baton.kernels.slot_lists import window_slots
from baton.kernels.sparse_attention import Listed, sparse_attention
from baton.kernels.store_rows import store_rows
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek_v41 import cache_layout
from baton.models.deepseek_v41.compressor import Compressor
from baton.models.deepseek_v41.config import V41Config
from baton.models.deepseek_v41.indexer import Indexer, Selection
from baton.models.deepseek_v41.rotary import RotaryTables
from baton.models.layers.linear import Fp8Linear


@dataclass
class AttentionState:
    """What one batch's layers hand to later ones. Each batch, and each tail, starts with an empty one."""

    window_slots: dict[str, Tensor] = field(default_factory=dict)  # by group
    selection: Selection | None = None  # the latest index source's


class Attention:
    def __init__(self, config: V41Config, source: ModelSource, layer: int, shared: RotaryTables) -> None:
        _check_sizes(config)
        self._config = config
        long_range = not config.is_draft_stage(layer) and config.compress_ratios[layer] > 0
        self._rotary = shared.stretched if long_range else shared.plain
        self._group = cache_layout.window_group(config, layer)
        self._window = cache_layout.window_rows(config, source, layer)
        self._history = cache_layout.compressed_rows(config, source, layer) if long_range else None

        prefix, read = f"{config.layer_name(layer)}.attn", source.weights.read
        heads, width, rank, groups = config.num_attention_heads, config.head_dim, config.q_lora_rank, config.o_groups
        mixed = groups * config.o_lora_rank
        self._down = Fp8Linear.load(source, {f"{prefix}.wq_a": rank, f"{prefix}.wkv": width}, config.hidden_size)
        self._query_gain = read(f"{prefix}.q_norm.weight", (rank,), source.dtype, mean=1)
        self._row_gain = read(f"{prefix}.kv_norm.weight", (width,), source.dtype, mean=1)
        self._query = Fp8Linear.load(source, {f"{prefix}.wq_b": heads * width}, rank)
        self._sinks = read(f"{prefix}.attn_sink", (heads,), torch.float32, std=1)
        self._mix_heads = Fp8Linear.load(source, {f"{prefix}.wo_a": mixed}, heads * width // groups, groups)
        self._output = Fp8Linear.load(source, {f"{prefix}.wo_b": config.hidden_size}, mixed)
        parts = config, source, layer, self._rotary
        self._compressor = Compressor(*parts) if layer in config.kv_source_layer_ids else None
        self._indexer = Indexer(*parts) if layer in config.index_source_layer_ids else None

    def write_history(self, x: Tensor, batch: Batch, cache: CacheTensors) -> None:
        """In a full layer, cache the long-range rows of the normed input x [T, hidden]. Call this before attending."""
        if self._compressor is not None:
            self._compressor(x, batch, cache)

    def write_window(self, rows: Tensor, batch: Batch, cache: CacheTensors) -> None:
        """Cache the batch's window rows, given as they leave their projection."""
        place = self._rotary, batch.positions, batch.slots[self._group], 1
        store_rows(rows, self._row_gain, self._config.rms_norm_eps, *place, self._window.rows(cache))

    def __call__(self, x: Tensor, batch: Batch, cache: CacheTensors, state: AttentionState) -> Tensor:
        """Attend from the normed input x [T, hidden], where T > 0."""
        config, eps = self._config, self._config.rms_norm_eps
        latent, row = self._down(x).split([config.q_lora_rank, config.head_dim], 1)
        latent = rms_norm(latent, self._query_gain, eps)
        window = Listed(self._window.rows(cache), self._window_slots(batch, cache, state))
        self.write_window(row, batch, cache)
        if self._indexer is not None:
            state.selection = self._indexer(x, latent, batch, cache, state.selection.pool if state.selection else None)
        history = None
        if self._history is not None:
            assert state.selection is not None, "an index source runs before any layer that reads history"
            history = Listed(self._history.rows(cache), state.selection.slots)
        queries = self._query(latent).unflatten(1, (config.num_attention_heads, config.head_dim))
        outputs = sparse_attention(queries, self._sinks, self._rotary, batch.positions, window, history)
        return self._output(self._mix_heads(outputs.flatten(1)))

    def _window_slots(self, batch: Batch, cache: CacheTensors, state: AttentionState) -> Tensor:
        if self._group not in state.window_slots:
            pages, floors = cache_layout.pages(batch, cache, self._group), cache_layout.floors(batch, self._group)
            state.window_slots[self._group] = window_slots(pages, self._config.sliding_window, floors)
        return state.window_slots[self._group]


def _check_sizes(config: V41Config) -> None:
    for key in ("head_dim", "index_head_dim", "index_n_heads", "candidate_block_size"):
        if getattr(config, key).bit_count() != 1:
            raise CheckpointError(f"config.json: {key} is supported only as a power of two")
