"""Makes a layer's history. The indexer's keys have a compressor of their own, which runs as more channels."""

import torch
from torch import Tensor

from baton.kernels.gemm.dense import DenseMatrix, dense_linear
from baton.kernels.kv_cache.pool_groups import pool_groups
from baton.kernels.kv_cache.store_rows import store_rows
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek.cached_rows import pages
from baton.models.deepseek_v4 import cache_layout
from baton.models.deepseek_v4.config import INDEXED_RATIO, V4Config


class Compressor:
    def __init__(self, config: V4Config, source: ModelSource, layer: int, rotary: Tensor) -> None:
        self._ratio, self._eps, self._rotary = config.compress_ratios[layer], config.rms_norm_eps, rotary
        self._halves = halves = 2 if self._ratio == INDEXED_RATIO else 1
        self._pending = cache_layout.pending_inputs(config, layer).name
        self.outputs = cache_layout.history_rows(config, source, layer)
        self.spacing = self._ratio // self.outputs[0].tokens_per_row

        read, hidden = source.weights.read, config.hidden_size
        prefixes = f"layers.{layer}.attn.compressor", f"layers.{layer}.attn.indexer.compressor"
        widths = {prefix: rows.width for prefix, rows in zip(prefixes, self.outputs, strict=False)}
        matrices, biases = [], []
        for prefix, width in widths.items():
            names = f"{prefix}.wkv", f"{prefix}.wgate"
            both = torch.cat([source.quantization.read_floats(name, halves * width, hidden) for name in names])
            matrices.append(both.unflatten(0, (-1, width)))
            biases.append(read(f"{prefix}.ape", (self._ratio, halves * width), torch.float32).unflatten(1, (-1, width)))
        self._projection, self._gate_bias = torch.cat(matrices, 1).flatten(0, 1), torch.cat(biases, 2).flatten(1)
        self._gains = [read(f"{name}.norm.weight", (width,), source.dtype, mean=1) for name, width in widths.items()]

    def __call__(self, x: Tensor, batch: Batch, cache: CacheTensors) -> None:
        group = cache_layout.pending_group(self._ratio)
        pending = pages(batch, cache, group), batch.slots[group], cache[self._pending].flatten(0, 1)
        inputs = dense_linear(x, DenseMatrix(self._projection), float32=True)
        pooled = pool_groups(inputs, self._gate_bias, self._halves, *pending)
        place = self._rotary, batch.positions, batch.slots[cache_layout.HISTORY], self._ratio
        parts = pooled.split([rows.width for rows in self.outputs], 1)
        for part, gain, rows in zip(parts, self._gains, self.outputs, strict=True):
            store_rows(part, gain, self._eps, *place, rows.rows(cache), spacing=self.spacing)
