"""A full layer's history: compressed rows, and the index keys by which they are found."""

import torch
from torch import Tensor

from baton.kernels.gemm.dense import DenseMatrix, dense_linear
from baton.kernels.kv_cache.compress_pairs import compress_pairs
from baton.kernels.kv_cache.store_rows import store_rows
from baton.kernels.norm.rms import rms_norm
from baton.models.base import ModelSource
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek_v41 import cache_layout
from baton.models.deepseek_v41.config import V41Config
from baton.models.layers.token_split import TokenSplit


class Compressor:
    def __init__(self, config: V41Config, source: ModelSource, layer: int, rotary: Tensor) -> None:
        self._ratio, self._eps, self._rotary = config.compress_ratios[layer], config.rms_norm_eps, rotary
        self._rows = cache_layout.compressed_rows(config, source, layer)
        self._keys = cache_layout.index_keys(config, source, layer)
        self._openers = cache_layout.pair_openers(config, layer).name

        def matrix(name: str, rows: int, columns: int) -> Tensor:
            return source.quantization.read_floats(f"layers.{layer}.attn.{name}", rows, columns)

        def gain(name: str, width: int) -> Tensor:
            return source.weights.read(f"layers.{layer}.attn.{name}.weight", (width,), source.dtype, mean=1)

        names = ("compressor.wkv", "compressor.wgate")[: self._ratio]
        self._projection = DenseMatrix(torch.cat([matrix(name, config.head_dim, config.hidden_size) for name in names]))
        self._gain = gain("compressor.norm", config.head_dim)
        self._key_projection = DenseMatrix(matrix("indexer.wk", config.index_head_dim, config.head_dim))
        self._key_gain = gain("indexer.k_norm", config.index_head_dim)

    def __call__(self, x: Tensor, split: TokenSplit, cache: CacheTensors) -> None:
        batch, latents = split.whole, self._latents(x, split, cache)
        place = self._rotary, batch.positions, batch.slots[cache_layout.HISTORY], self._ratio
        store_rows(latents, None, self._eps, *place, self._rows.rows(cache))
        keys = dense_linear(latents, self._key_projection)
        store_rows(keys, self._key_gain, self._eps, *place, self._keys.rows(cache))

    def _latents(self, x: Tensor, split: TokenSplit, cache: CacheTensors) -> Tensor:
        if self._ratio == 1:
            return split.gather(rms_norm(dense_linear(x, self._projection), self._gain, self._eps))
        inputs = dense_linear(x, self._projection, float32=True)
        batch, inputs = split.whole, split.gather(inputs)  # a pair may straddle two ranks
        slots, openers = batch.slots[cache_layout.COMPRESSOR], cache[self._openers].flatten(0, 1)
        return compress_pairs(inputs, self._gain, self._eps, batch.positions, batch.rows, slots, openers)
