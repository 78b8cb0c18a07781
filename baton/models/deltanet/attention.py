"""Full attention, with a norm on each query and key head and a sigmoid gate on the output."""

import torch
from torch import Tensor

from baton.distributed.shards import head_range
from baton.kernels.attention.paged import paged_attention
from baton.kernels.kv_cache.rotate_and_store import HeadNorms, rotate_and_store
from baton.kernels.norm.gated import gated_norm
from baton.models.cache_tensors import CacheTensors
from baton.models.deltanet.loading import Loader
from baton.models.dense.attention import Places
from baton.models.dense.cached_heads import key_value_fields
from baton.models.dense.rotary import Rotary
from baton.models.layers.linear import Linear, Part

HISTORY = "history"


class Attention:
    def __init__(self, loader: Loader, prefix: str, label: str, rotary: Rotary, *, stores_alone: bool = False) -> None:
        config, order = loader.config, rotary.channel_order
        hidden, heads, kv_heads = config.hidden_size, config.num_attention_heads, config.num_key_value_heads
        head_dim, self._process_group = config.head_dim, loader.source.ranks.tensor

        def heads_of(name: str, count: int, channels: Tensor | None) -> Part:
            """This rank's heads. Each row of `channels` picks from every head, to make one section of the result."""
            width = head_dim if channels is None else channels.numel()
            rows = head_range(count, width, self._process_group)
            if channels is not None:
                firsts = torch.arange(0, len(rows), width, device=channels.device)
                channels = (firsts[None, :, None] + channels[:, None, :]).flatten()
            return Part(f"{prefix}.{name}", count * width, rows, channels)

        # A stored head has its query and then its gate. Reordering queries and keys alike changes no score.
        gate_and_query = torch.stack([head_dim + torch.arange(head_dim, device=order.device), order])
        key_and_value = heads_of("k_proj", kv_heads, order[None]), heads_of("v_proj", kv_heads, None)
        own, source = head_range(heads, head_dim, self._process_group), loader.source
        self._width = len(own)
        self._project = Linear(source, hidden, heads_of("q_proj", heads, gate_and_query), *key_and_value)
        if stores_alone:
            self._project_kv = Linear(source, hidden, *key_and_value)
        self._output = Linear(source, heads * head_dim, Part(f"{prefix}.o_proj", hidden), columns=own)
        query_norm, key_norm = (loader.norm(f"{prefix}.{name}", head_dim)[order] for name in ("q_norm", "k_norm"))
        self._norms = HeadNorms(query_norm, key_norm, config.rms_norm_eps)
        self.fields = key_value_fields(loader.source, label, kv_heads, head_dim)

    def __call__(self, hidden: Tensor, places: Places, cache: CacheTensors) -> Tensor:
        keys, values = (cache[field.name] for field in self.fields)
        projected = self._project(hidden)
        gate, qkv = projected[:, : self._width], projected[:, self._width :]
        queries = rotate_and_store(qkv, places.turns, self._norms, keys, values, places.slots)
        attended = paged_attention(queries, keys, values, places.sequences)
        return self._process_group.all_reduce(self._output(gated_norm(attended, gate, None, 0.0, sigmoid=True)))

    def store(self, hidden: Tensor, places: Places, cache: CacheTensors) -> None:
        """Write the tokens' keys and values, without attending. Needs `stores_alone`."""
        keys, values = (cache[field.name] for field in self.fields)
        rotate_and_store(self._project_kv(hidden), places.turns, self._norms, keys, values, places.slots)
