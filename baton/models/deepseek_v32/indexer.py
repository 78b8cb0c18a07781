"""The lightning indexer: a key for every token, and each token's choice of the rows that it attends to."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from baton.kernels.gemm.dense import DenseMatrix, dense_linear
from baton.kernels.indexer.queries import index_queries
from baton.kernels.kv_cache.row_formats import FP4_HADAMARD, FP8_HADAMARD
from baton.kernels.kv_cache.store_rows import store_rows
from baton.kernels.norm.layer import layer_norm
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek.cached_rows import CachedRows, if_native, pages
from baton.models.deepseek.selection import Search, Selection, select_rows
from baton.models.deepseek_v32.config import INNER_NORM_EPS, V32Config
from baton.models.layers.linear import Linear, Part

HISTORY = "history"


class Indexer(ABC):
    """Attention's first product includes `key_part`."""

    def __init__(
        self, config: V32Config, source: ModelSource, prefix: str, search: Search, order: Tensor | None = None
    ) -> None:
        """`order` rearranges the channels of the keys and of each query head alike, which changes no score."""
        read, heads, width, hidden = (
            source.weights.read,
            config.index_n_heads,
            config.index_head_dim,
            config.hidden_size,
        )
        key_format = FP4_HADAMARD if source.settings.index_rows == "fp4" else FP8_HADAMARD
        self.keys = CachedRows(f"{prefix}.keys", width, if_native(source, key_format), search.ratio)
        self.key_part, self._search = Part(f"{prefix}.wk", width, order=order), search
        self._gain = read(f"{prefix}.k_norm.weight", (width,), source.dtype, mean=1)
        self._bias = read(f"{prefix}.k_norm.bias", (width,), source.dtype)
        if order is not None:
            self._gain, self._bias = self._gain[order], self._bias[order]
            order = (torch.arange(heads, device=order.device)[:, None] * width + order).flatten()
        self._query = Linear(source, config.q_lora_rank, Part(f"{prefix}.wq_b", heads * width, order=order))
        self._head_weights = DenseMatrix(source.quantization.read_floats(f"{prefix}.weights_proj", heads, hidden))

    @abstractmethod
    def store(self, x: Tensor, keys: Tensor, batch: Batch, cache: CacheTensors) -> None:
        """Cache the index rows of the normed input x, given its product with `key_part`."""

    @abstractmethod
    def __call__(self, x: Tensor, latent: Tensor, batch: Batch, cache: CacheTensors) -> Tensor:
        """The slots that each token attends to, for the normed input x and its query latent."""

    def _norm(self, keys: Tensor) -> Tensor:
        return layer_norm(keys, self._gain, self._bias, INNER_NORM_EPS)

    def _select(self, x: Tensor, latent: Tensor, rotary: Tensor | None, batch: Batch, cache: CacheTensors) -> Selection:
        keys, weights = self.keys.rows(cache), dense_linear(x, self._head_weights)
        queries = self._query(latent).unflatten(1, (weights.shape[1], -1))
        queries = index_queries(queries, rotary, batch.positions, keys, lead=True)
        own = pages(batch, cache, HISTORY, self._search.ratio)
        return select_rows(self._search, queries, weights, keys, own, batch)


class TokenIndexer(Indexer):
    """It has a rotated key for each token."""

    def __init__(self, config: V32Config, source: ModelSource, prefix: str, rotary: Tensor, skips_first: bool) -> None:
        order, rotated = None, config.qk_rope_head_dim
        if config.index_rotates_adjacent_pairs:  # the kernels pair halves
            channels = torch.arange(config.index_head_dim, device=source.device)
            order = torch.cat([channels[:rotated:2], channels[1:rotated:2], channels[rotated:]])
        super().__init__(config, source, prefix, Search(config.index_topk, 1, skips_first), order)
        self._rotary = rotary

    def store(self, x: Tensor, keys: Tensor, batch: Batch, cache: CacheTensors) -> None:
        place = batch.positions, batch.slots[HISTORY]
        store_rows(self._norm(keys), None, INNER_NORM_EPS, self._rotary, *place, 1, self.keys.rows(cache), lead=True)

    def __call__(self, x: Tensor, latent: Tensor, batch: Batch, cache: CacheTensors) -> Tensor:
        return self._select(x, latent, self._rotary, batch, cache).slots
