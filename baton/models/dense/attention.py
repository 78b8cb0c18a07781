"""Grouped-query attention, over a sequence's whole history or a sliding window of it."""

from typing import NamedTuple

import torch
from torch import Tensor

from baton.distributed.shards import head_range
from baton.kernels.attention.paged import PagedSequences, paged_attention
from baton.kernels.kv_cache.rotate_and_store import HeadNorms, rotate_and_store
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.dense.cached_heads import key_value_fields
from baton.models.dense.config import DenseConfig
from baton.models.layers.linear import Linear, Part


class Places(NamedTuple):
    """Where a step's tokens lie, for all the attention layers of one cache group."""

    turns: Tensor
    slots: Tensor
    sequences: PagedSequences

    @classmethod
    def of(cls, batch: Batch, group: str, turns: Tensor, *, window: int = 0, skips_first: bool = False) -> "Places":
        spans = batch.rows, batch.positions, batch.query_starts, batch.max_query, batch.max_drafts
        return cls(turns, batch.slots[group], PagedSequences(batch.block_tables[group], *spans, skips_first, window))


class Attention:
    def __init__(self, source: ModelSource, config: DenseConfig, prefix: str, label: str) -> None:
        hidden, head_dim = config.hidden_size, config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._process_group = source.ranks.tensor
        queries, rows = (
            (count * head_dim, head_range(count, head_dim, self._process_group)) for count in (heads, kv_heads)
        )
        qkv = (Part(f"{prefix}.{name}_proj", *held) for name, held in zip("qkv", (queries, rows, rows), strict=True))
        self._qkv = Linear(source, hidden, *qkv, bias=config.has_qkv_bias)
        output = Part(f"{prefix}.o_proj", hidden)
        self._output = Linear(source, queries[0], output, columns=queries[1], bias=config.has_output_bias)
        self._head_norms, self._sinks = None, None
        if config.has_head_norms:
            query, key = (read_norm(source, f"{prefix}.{name}", head_dim) for name in ("q_norm", "k_norm"))
            self._head_norms = HeadNorms(query, key, config.rms_norm_eps)
        if config.has_sinks:
            shard = {0: [head_range(heads, 1, self._process_group)]}
            self._sinks = source.weights.read(f"{prefix}.sinks", (heads,), torch.float32, std=1, shard=shard)
        self.fields = key_value_fields(source, label, kv_heads, head_dim)

    def __call__(self, hidden: Tensor, places: Places, cache: CacheTensors) -> Tensor:
        keys, values = (cache[field.name] for field in self.fields)
        queries = rotate_and_store(self._qkv(hidden), places.turns, self._head_norms, keys, values, places.slots)
        attended = paged_attention(queries, keys, values, places.sequences, self._sinks)
        return self._process_group.all_reduce(self._output(attended.flatten(1)))


def read_norm(source: ModelSource, name: str, size: int) -> Tensor:
    return source.weights.read(f"{name}.weight", (size,), source.dtype, mean=1, std=0.1)
