"""The attention sublayer: a sliding window, plus a selection of compressed long-range rows."""

from torch import Tensor

from baton.kernels.attention.attended_rows import Listed
from baton.kernels.gemm.activations import Input
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek.attention import AttentionState, LongRange, WindowAttention
from baton.models.deepseek.cached_rows import pages
from baton.models.deepseek.config import not_powers_of_two, refuse
from baton.models.deepseek.indexer import Indexer
from baton.models.deepseek.rotary import RotaryTables
from baton.models.deepseek.selection import Search
from baton.models.deepseek_v41 import cache_layout
from baton.models.deepseek_v41.compressor import Compressor
from baton.models.deepseek_v41.config import V41Config
from baton.models.layers.token_split import TokenSplit


class Attention(WindowAttention):
    def __init__(self, config: V41Config, source: ModelSource, layer: int, rotary: RotaryTables) -> None:
        refuse(not_powers_of_two(config, "head_dim", "index_head_dim", "index_n_heads", "candidate_block_size"))
        window = cache_layout.window_group(config, layer), cache_layout.window_rows(config, source, layer)
        super().__init__(config, source, layer, rotary, *window)
        if self._ratio:
            self._history = cache_layout.compressed_rows(config, source, layer)
            self._keys = cache_layout.index_keys(config, source, layer)
        pool_blocks = config.candidate_topk_blocks if layer == config.candidate_source_layer_id else 0
        search = Search(config.index_topk, self._ratio, pool_block=config.candidate_block_size, pool_blocks=pool_blocks)
        parts = config, source, layer, self._rotary
        self._compressor = Compressor(*parts) if layer in config.kv_source_layer_ids else None
        self._indexer = Indexer(*parts, search) if layer in config.index_source_layer_ids else None

    def floors(self, batch: Batch) -> Tensor:
        return cache_layout.floors(batch, self.group)

    def write_history(self, x: Tensor, split: TokenSplit, cache: CacheTensors) -> None:
        """In a full layer, cache the long-range rows of the normed input x [T, hidden]. Call this before attending."""
        if self._compressor is not None:
            self._compressor(x, split, cache)

    def _start_long_range(self, x: Tensor, batch: Batch, cache: CacheTensors, state: AttentionState) -> LongRange:
        def long_range(latent: Input) -> Listed:
            if self._indexer is not None:
                own = pages(batch, cache, cache_layout.HISTORY, self._ratio)
                pool = state.selection.pool if state.selection else None
                state.selection = self._indexer(x, latent, self._keys.rows(cache), own, batch, pool)
            assert state.selection is not None, "an index source runs before any layer that reads history"
            return Listed(self._history.rows(cache), state.selection.slots)

        return long_range
