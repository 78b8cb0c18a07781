"""The lightning indexer: a key for every token, and each token's choice of the rows that it attends to."""

from torch import Tensor
from torch.nn.functional import layer_norm, linear

from baton.kernels.indexer.queries import index_queries
from baton.kernels.kv_cache.row_formats import FP4_HADAMARD, FP8_HADAMARD
from baton.kernels.kv_cache.slot_lists import Pages
from baton.kernels.kv_cache.store_rows import store_rows
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek.cached_rows import CachedRows, if_native
from baton.models.deepseek.selection import Search, select_rows
from baton.models.deepseek_v32.config import INNER_NORM_EPS, V32Config
from baton.models.layers.linear import Linear, Part


class Indexer:
    """Its key projection is part of attention's first product."""

    def __init__(self, config: V32Config, source: ModelSource, prefix: str, rotary: Tensor, skips_first: bool) -> None:
        read, heads, width, hidden = (
            source.weights.read,
            config.index_n_heads,
            config.index_head_dim,
            config.hidden_size,
        )
        key_format = FP4_HADAMARD if source.settings.index_rows == "fp4" else FP8_HADAMARD
        self.keys = CachedRows(f"{prefix}.keys", width, if_native(source, key_format))
        self._rotary, self._search = rotary, Search(config.index_topk, 1, skips_first)
        self._gain = read(f"{prefix}.k_norm.weight", (width,), source.dtype, mean=1)
        self._bias = read(f"{prefix}.k_norm.bias", (width,), source.dtype)
        self._query = Linear(source, config.q_lora_rank, Part(f"{prefix}.wq_b", heads * width))
        self._head_weights = read(f"{prefix}.weights_proj.weight", (heads, hidden), source.dtype, std=hidden**-0.5)

    def store(self, keys: Tensor, positions: Tensor, slots: Tensor, cache: CacheTensors) -> None:
        normed = layer_norm(keys, self._gain.shape, self._gain, self._bias, INNER_NORM_EPS)
        store_rows(normed, None, INNER_NORM_EPS, self._rotary, positions, slots, 1, self.keys.rows(cache), lead=True)

    def __call__(self, x: Tensor, latent: Tensor, pages: Pages, batch: Batch, cache: CacheTensors) -> Tensor:
        """Slots [T, index_topk] for the normed input x and its query latent."""
        keys, queries = self.keys.rows(cache), self._query(latent).unflatten(1, (len(self._head_weights), -1))
        queries = index_queries(queries, self._rotary, batch.positions, keys, lead=True)
        return select_rows(self._search, queries, linear(x, self._head_weights), keys, pages, batch).slots
