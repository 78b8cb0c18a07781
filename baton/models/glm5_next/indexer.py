"""The indexer that has one key for each group of tokens. It selects whole groups, and adds the unfinished one."""

import torch
from torch import Tensor

from baton.cache.spec import Field
from baton.kernels.gemm.dense import DenseMatrix, dense_linear
from baton.kernels.kv_cache.pool_groups import pool_groups
from baton.kernels.kv_cache.slot_lists import pooled_slots
from baton.kernels.kv_cache.store_rows import store_rows
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek.cached_rows import pages
from baton.models.deepseek.selection import Search
from baton.models.deepseek_v32.indexer import HISTORY, Indexer
from baton.models.deltanet.snapshots import SNAPSHOTS
from baton.models.glm5_next.config import Glm5NextConfig


class PooledIndexer(Indexer):
    def __init__(self, config: Glm5NextConfig, source: ModelSource, layer: int) -> None:
        prefix = f"{config.layer_name(layer)}.self_attn.indexer"
        width, hidden = config.index_head_dim, config.hidden_size
        self._ratio, self._first = config.index_kpool, int(layer == config.num_hidden_layers)  # MTP has no position 0
        super().__init__(config, source, prefix, Search(config.index_topk // self._ratio, self._ratio))
        read, name = source.weights.read, f"{prefix}.index_kpool_compress"
        self._gate = DenseMatrix(read(f"{name}_gate", (width, hidden), source.dtype, std=hidden**-0.5))
        self._gate_bias = read(f"{name}_ape", (self._ratio, width), torch.float32)
        # Each token's key and gates. A group lies within a block, so the newest snapshot has all of an unfinished one.
        self.pending = Field(f"{prefix}.pending", (2 * width,), "float32")

    def store(self, x: Tensor, keys: Tensor, batch: Batch, cache: CacheTensors) -> None:
        inputs = torch.cat([self._norm(keys), dense_linear(x, self._gate, float32=True)], 1)
        pending = pages(batch, cache, SNAPSHOTS), batch.slots[SNAPSHOTS], cache[self.pending.name].flatten(0, 1)
        pooled = pool_groups(inputs, self._gate_bias, 1, *pending)
        store_rows(pooled, None, 0.0, None, batch.positions, batch.slots[HISTORY], self._ratio, self.keys.rows(cache))

    def __call__(self, x: Tensor, latent: Tensor, batch: Batch, cache: CacheTensors) -> Tensor:
        groups = self._select(x, latent, None, batch, cache).rows
        return pooled_slots(pages(batch, cache, HISTORY), groups, self._ratio, self._first)
