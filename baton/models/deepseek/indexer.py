"""Chooses the compressed rows that each token attends to."""

from collections.abc import Callable

from torch import Tensor

from baton.kernels.gemm.activations import Input
from baton.kernels.gemm.dense import DenseMatrix, dense_linear
from baton.kernels.indexer.queries import index_queries
from baton.kernels.kv_cache.row_formats import Rows
from baton.kernels.kv_cache.slot_lists import Pages
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.deepseek.config import StreamConfig
from baton.models.deepseek.selection import Search, Selection, select_rows
from baton.models.layers.linear import Linear, Part


class Indexer:
    def __init__(self, config: StreamConfig, source: ModelSource, layer: int, rotary: Tensor, search: Search) -> None:
        self._rotary, self._search = rotary, search
        prefix, heads, hidden = f"layers.{layer}.attn.indexer", config.index_n_heads, config.hidden_size
        self._query = Linear(source, config.q_lora_rank, Part(f"{prefix}.wq_b", heads * config.index_head_dim))
        self._head_weights = DenseMatrix(source.quantization.read_floats(f"{prefix}.weights_proj", heads, hidden))

    def __call__(
        self,
        x: Tensor,
        latent: Input,
        keys: Rows,
        pages: Pages,
        batch: Batch,
        pool: Tensor | None = None,
        await_keys: Callable[[], None] = lambda: None,
    ) -> Selection:
        """Select for the normed input x and its query latent. The keys may be unwritten until `await_keys` returns."""
        weights = dense_linear(x, self._head_weights)
        queries = self._query.product.of_input(latent).unflatten(1, (weights.shape[1], -1))
        queries = index_queries(queries, self._rotary, batch.positions, keys)
        await_keys()
        return select_rows(self._search, queries, weights, keys, pages, batch, pool)
