"""A layer whose attention adds its own compressed rows to the window: the indexer's choice of them, or all."""

from torch import Tensor

from baton.kernels.attention.attended_rows import Listed, Paged
from baton.kernels.gemm.activations import Input
from baton.kernels.mhc import MhcWeights
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek.attention import AttentionState, LongRange, WindowAttention
from baton.models.deepseek.cached_rows import pages
from baton.models.deepseek.indexer import Indexer
from baton.models.deepseek.layer import StreamLayer
from baton.models.deepseek.rotary import RotaryTables
from baton.models.deepseek.selection import Search
from baton.models.deepseek_v4 import cache_layout
from baton.models.deepseek_v4.compressor import Compressor
from baton.models.deepseek_v4.config import INDEXED_RATIO, V4Config
from baton.models.layers.mhc import load_head_mhc
from baton.models.layers.side_stream import beside


class Attention(WindowAttention):
    normalises_heads = True

    def __init__(self, config: V4Config, source: ModelSource, layer: int, rotary: RotaryTables) -> None:
        window = cache_layout.window_group(config, layer), cache_layout.window_rows(config, source, layer)
        super().__init__(config, source, layer, rotary, *window)
        if self._ratio:
            self._compressor = Compressor(config, source, layer, self._rotary)
        if self._ratio == INDEXED_RATIO:
            self._indexer = Indexer(config, source, layer, self._rotary, Search(config.index_topk, self._ratio))

    def _start_long_range(self, x: Tensor, batch: Batch, cache: CacheTensors, state: AttentionState) -> LongRange:
        await_rows = beside("compressor", x, lambda: self._compressor(x, batch, cache))
        history, *keys = self._compressor.outputs
        rows, own = history.rows(cache), pages(batch, cache, cache_layout.HISTORY, history.tokens_per_row)

        def long_range(latent: Input) -> Listed | Paged:
            if self._indexer:
                selection = self._indexer(x, latent, keys[0].rows(cache), own, batch, await_keys=await_rows)
                return Listed(rows, selection.slots)
            await_rows()
            return Paged(rows, own, self._ratio, batch.max_context // self._ratio, self._compressor.spacing)

        return long_range


class Layer(StreamLayer[Attention]):
    def __init__(self, config: V4Config, source: ModelSource, index: int, rotary: RotaryTables) -> None:
        super().__init__(
            config,
            source,
            index,
            Attention(config, source, index, rotary),
            experts=config.n_routed_experts,
            top_k=config.num_experts_per_tok,
            hashed=index < config.num_hash_layers,
        )


def head_mhc(config: V4Config, source: ModelSource, prefix: str = "") -> MhcWeights:
    return load_head_mhc(source, prefix, width=config.hidden_size, norm_eps=config.rms_norm_eps, gate_eps=config.hc_eps)
