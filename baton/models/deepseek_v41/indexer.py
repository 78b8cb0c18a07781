"""Chooses the compressed rows that each token attends to."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from baton.kernels.block_scores import block_scores
from baton.kernels.index_logits import index_logits, pool_logits
from baton.kernels.index_queries import index_queries
from baton.kernels.slot_lists import selected_slots
from baton.kernels.top_k import top_k
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek_v41 import cache_layout
from baton.models.deepseek_v41.config import V41Config
from baton.models.layers.linear import Fp8Linear

SCORES_AT_ONCE = 1 << 27  # tokens are scored in tiles, so that working memory stays near 0.7 GB at any context


@dataclass(frozen=True)
class Selection:
    """Int32 lists for each token, ascending and padded with -1."""

    rows: Tensor  # [T, index_topk], numbered within the sequence
    slots: Tensor  # the same rows in the cache
    pool: Tensor | None  # [T, candidate_topk_blocks]; None before the candidate source, or if nothing can be left out


class Indexer:
    def __init__(self, config: V41Config, source: ModelSource, layer: int, rotary: Tensor) -> None:
        self._config, self._rotary = config, rotary
        self._makes_pool = layer == config.candidate_source_layer_id
        self._keys = cache_layout.index_keys(config, source, layer)
        prefix, heads, hidden = f"layers.{layer}.attn.indexer", config.index_n_heads, config.hidden_size
        self._query = Fp8Linear.load(source, {f"{prefix}.wq_b": heads * config.index_head_dim}, config.q_lora_rank)
        self._head_weights = source.weights.read(
            f"{prefix}.weights_proj.weight", (heads, hidden), source.dtype, std=hidden**-0.5
        )

    def __call__(self, x: Tensor, latent: Tensor, batch: Batch, cache: CacheTensors, pool: Tensor | None) -> Selection:
        """Select for the normed input x and its query latent, from the rows of `pool` if there is one."""
        config, ratio, keys = self._config, self._keys.tokens_per_row, self._keys.rows(cache)
        pages = cache_layout.pages(batch, cache, cache_layout.HISTORY, ratio)
        queries = self._query(latent).unflatten(1, (config.index_n_heads, config.index_head_dim))
        queries = index_queries(queries, self._rotary, batch.positions, keys)
        weights = linear(x, self._head_weights)  # scores only rank, so their constant factor is left out

        block = config.candidate_block_size
        pool_rows = config.candidate_topk_blocks * block
        longest = batch.max_context // ratio if pool is None else pool_rows
        tile = max(16, SCORES_AT_ONCE // max(1, longest) // 16 * 16)  # slices stay aligned, so nothing recompiles
        chosen, new_pool = [], []
        for first in range(0, len(x), tile):
            tokens = slice(first, first + tile)
            operands = queries[tokens], weights[tokens], keys, pages.of_tokens(tokens), ratio
            if pool is None:
                scores = index_logits(*operands, longest, batch.max_query == 1 or batch.speculative)
            else:
                scores = pool_logits(*operands, pool[tokens], block)
            chosen.append(top_k(scores, config.index_topk))
            if self._makes_pool and longest > pool_rows:
                new_pool.append(top_k(block_scores(scores, block), config.candidate_topk_blocks))
            del scores  # or two tiles would be alive at once
        rows, slots = selected_slots(pages, _joined(chosen), pool, block)
        return Selection(rows, slots, _joined(new_pool) if new_pool else pool)


def _joined(tiles: list[Tensor]) -> Tensor:
    return tiles[0] if len(tiles) == 1 else torch.cat(tiles)
