"""V4's and V4.1's attention sublayer: a sliding window, plus whatever long-range rows a generation adds."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from baton.distributed.shards import head_range
from baton.kernels.attention.attended_rows import Listed, Paged
from baton.kernels.attention.sparse import rounded_sparse_attention, sparse_attention
from baton.kernels.gemm.activations import Input
from baton.kernels.kv_cache.slot_lists import window_slots
from baton.kernels.kv_cache.store_rows import store_rows
from baton.kernels.norm.rms import rms_norm, rounded_rms_norm
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek.cached_rows import CachedRows, pages
from baton.models.deepseek.config import StreamConfig
from baton.models.deepseek.indexer import Indexer
from baton.models.deepseek.rotary import RotaryTables
from baton.models.deepseek.selection import Selection
from baton.models.layers.linear import Linear, Part
from baton.models.layers.side_stream import beside
from baton.models.layers.token_split import TokenSplit

LongRange = Callable[[Input], Listed | Paged]  # from the query latent to the rows attended to


@dataclass
class AttentionState:
    """What one batch's layers hand to later ones. Each batch, and each tail, starts with its own."""

    window_slots: dict[str, Tensor] = field(default_factory=dict)  # by group; a missing one is the plain window
    ended: bool = False  # the lists in `window_slots` end at their first negative entry
    selection: Selection | None = None  # from the latest layer that has an indexer
    split: TokenSplit | None = None  # the batch is this rank's run of it


class WindowAttention:
    normalises_heads = False
    _indexer: Indexer | None = None

    def __init__(
        self, config: StreamConfig, source: ModelSource, layer: int, rotary: RotaryTables, group: str, rows: CachedRows
    ) -> None:
        self._config, self.group, self._window = config, group, rows
        self._ratio = 0 if config.is_draft_stage(layer) else config.compress_ratios[layer]
        self._rotary = rotary.stretched if self._ratio else rotary.plain

        prefix, read = f"{config.layer_name(layer)}.attn", source.weights.read
        heads, width, rank, groups = config.num_attention_heads, config.head_dim, config.q_lora_rank, config.o_groups
        mixed = groups * config.o_lora_rank
        self._down = Linear(source, config.hidden_size, Part(f"{prefix}.wq_a", rank), Part(f"{prefix}.wkv", width))
        self._query_gain = read(f"{prefix}.q_norm.weight", (rank,), source.dtype, mean=1)
        self._row_gain = read(f"{prefix}.kv_norm.weight", (width,), source.dtype, mean=1)
        self._process_group = process_group = source.ranks.tensor
        own = head_range(groups, config.o_lora_rank, process_group)
        self._query = Linear(
            source, rank, Part(f"{prefix}.wq_b", heads * width, head_range(heads, width, process_group))
        )
        self._sinks = read(
            f"{prefix}.attn_sink", (heads,), torch.float32, std=1, shard={0: [head_range(heads, 1, process_group)]}
        )
        self._head_groups = groups // process_group.size
        self._mix_heads = Linear(
            source, heads * width // groups, Part(f"{prefix}.wo_a", mixed, own), groups=self._head_groups
        )
        self._output = Linear(source, mixed, Part(f"{prefix}.wo_b", config.hidden_size), columns=own)
        self.takes_rounded_rows = self._down.product.takes_rounded_rows

    def floors(self, batch: Batch) -> Tensor | None:
        """For each token, the position below which the window holds nothing."""
        return None

    def write_window(self, rows: Tensor, batch: Batch, cache: CacheTensors) -> None:
        """Cache the batch's window rows, given as they leave their projection."""
        place = self._rotary, batch.positions, batch.slots[self.group], 1
        store_rows(rows, self._row_gain, self._config.rms_norm_eps, *place, self._window.rows(cache))

    def write_window_alone(self, x: Input, batch: Batch, cache: CacheTensors) -> None:
        """Cache the window rows of the normed input x, without attending."""
        self.write_window(self._down.product.of_input(x)[:, self._config.q_lora_rank :], batch, cache)

    def __call__(self, x: Input, batch: Batch, cache: CacheTensors, state: AttentionState) -> Tensor:
        """Attend from the normed input x [T, hidden], where T > 0."""
        config, eps = self._config, self._config.rms_norm_eps
        long_range = self._start_long_range(x.values, batch, cache, state) if self._ratio else None
        latent, row = self._down.product.of_input(x).split([config.q_lora_rank, config.head_dim], 1)
        query, norm = self._query.product, (latent, self._query_gain, eps)
        normed = rounded_rms_norm(*norm) if query.takes_rounded_rows else Input(rms_norm(*norm))
        history: Listed | Paged | None
        if long_range and self._indexer:  # a chain of small kernels, while the queries' weights keep memory busy
            await_queries = beside("queries", latent, lambda: query.of_input(normed))
            history = long_range(normed)
            queries = await_queries()
        else:
            queries = query.of_input(normed)
            history = long_range(normed) if long_range else None
        if self.group not in state.window_slots:
            own = pages(batch, cache, self.group)
            state.window_slots[self.group] = window_slots(own, config.sliding_window, self.floors(batch))
        window = Listed(self._window.rows(cache), state.window_slots[self.group], state.ended)
        if state.split:
            self.write_window(state.split.gather(row), state.split.whole, cache)
        else:
            self.write_window(row, batch, cache)
        operands = (
            queries.unflatten(1, (-1, config.head_dim)),
            self._sinks,
            self._rotary,
            batch.positions,
            window,
            history,
        )
        mix, query_eps = self._mix_heads.product, eps if self.normalises_heads else None
        if mix.takes_rounded_rows:
            mixed = mix.of_rows(rounded_sparse_attention(*operands, groups=self._head_groups, query_eps=query_eps))
        else:
            mixed = mix(sparse_attention(*operands, query_eps=query_eps).flatten(1))
        return self._process_group.all_reduce(self._output(mixed))

    def _start_long_range(self, x: Tensor, batch: Batch, cache: CacheTensors, state: AttentionState) -> LongRange:
        """Starts the work that needs only x."""
        raise NotImplementedError
