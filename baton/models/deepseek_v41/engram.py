"""Engram: a memory of n-grams, looked up by hash and added to the residual streams."""

from collections.abc import Callable

import torch
from torch import Tensor

from baton.kernels.engram import add_gated_value, hash_ngrams
from baton.kernels.mhc import Streams, mix_streams
from baton.kernels.mhc.reference import STREAMS
from baton.models.base import ModelSource
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek_v41.cache_layout import ENCODER_WINDOW, ENGRAM_TOKENS
from baton.models.deepseek_v41.config import V41Config
from baton.models.deepseek_v41.engram_hash import hash_constants, made_up_token_map, read_token_map
from baton.models.layers.linear import Linear, Part
from baton.models.layers.lookup_table import LookupTable, Placement
from baton.models.layers.side_stream import on_side_stream
from baton.models.layers.token_split import TokenSplit


class EngramAddresses:
    """Finds every Engram layer's table rows.

    Compressed ids live in the cache like any window row, so chunks, prefix hits, transfers and rollback all carry them.
    """

    def __init__(self, config: V41Config, source: ModelSource) -> None:
        random = source.settings.weights == "random"
        token_map = made_up_token_map(config) if random else read_token_map(config, source.folder)
        self.token_map = torch.tensor(token_map, dtype=torch.int32, device=source.device)
        self.constants = hash_constants(config, token_map[config.engram_pad_token_id], source.device)
        self._layers = config.engram_layer_ids

    def __call__(self, split: TokenSplit, cache: CacheTensors, in_image: Tensor | None) -> dict[int, Tensor]:
        """Record the whole batch's tokens, and return the addresses [T, columns] of this rank's, by layer."""
        batch, own = split.whole, split.own
        ids, new_ids = cache[ENGRAM_TOKENS], self.token_map.index_select(0, batch.tokens)
        if in_image is not None:
            new_ids.masked_fill_(in_image, -1)  # an n-gram stops at a negative id, so none spans an image
        ids.view(-1)[batch.slots[ENCODER_WINDOW]] = new_ids
        addresses = hash_ngrams(ids, batch.block_tables[ENCODER_WINDOW], own.rows, own.positions, self.constants)
        return dict(zip(self._layers, addresses, strict=True))


class Engram:
    def __init__(self, config: V41Config, source: ModelSource, layer: int, placement: Placement) -> None:
        read, prefix, hidden = source.weights.read, f"layers.{layer}.engram", config.hidden_size
        rows, width = config.engram_num_embeddings[config.engram_layer_ids.index(layer)], config.engram_head_dim
        columns = (config.engram_max_ngram_size - 1) * config.engram_n_heads
        self._table = LookupTable(source, f"{prefix}.embed", rows, width, placement)
        self._keys_value = Linear(source, columns * width, Part(f"{prefix}.wkv", (STREAMS + 1) * hidden))
        query_gain, key_gain = (
            read(f"{prefix}.{side}_weight", (STREAMS, hidden), torch.float32, mean=1) for side in "qk"
        )
        self._gain = query_gain * key_gain
        self._eps = config.rms_norm_eps

    def look_up(self, addresses: Tensor, dtype: torch.dtype) -> Callable[[], Tensor]:
        """Addresses depend on the tokens alone, so rows can cross from the host while the earlier layers run."""
        return on_side_stream("engram", addresses.device, lambda: self._table(addresses, dtype))

    def __call__(self, streams: Streams, rows: Callable[[], Tensor], in_image: Tensor | None) -> Streams:
        values, _ = mix_streams(streams)
        keys_value = self._keys_value(rows())
        if in_image is not None:
            keys_value.masked_fill_(in_image[:, None], 0)
        return Streams(add_gated_value(values, keys_value, self._gain, self._eps), streams.gates)
