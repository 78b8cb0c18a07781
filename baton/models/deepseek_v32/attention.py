"""Multi-head latent attention. The latent's expansion into keys and values is applied to queries and outputs."""

from functools import partial

from torch import Tensor

from baton.distributed.shards import head_range
from baton.kernels.attention.attended_rows import Listed, Paged
from baton.kernels.attention.latent import Queries, latent_attention
from baton.kernels.gemm.dense import DenseMatrix, dense_linear
from baton.kernels.kv_cache.row_formats import FP8_FLOAT
from baton.kernels.kv_cache.store_rows import store_rows
from baton.kernels.norm.rms import rms_norm
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek.cached_rows import CachedRows, if_native, pages, plain_dtype
from baton.models.deepseek_v32.config import V32Config
from baton.models.deepseek_v32.indexer import HISTORY, Indexer
from baton.models.layers.linear import Linear, Part, read_dequantized
from baton.models.layers.side_stream import beside


class Attention:
    def __init__(
        self, config: V32Config, source: ModelSource, layer: int, rotary: Tensor | None, indexer: Indexer | None
    ) -> None:
        self._config, self._rotary, self._indexer = config, rotary, indexer
        self._skips_first, prefix = layer == config.num_hidden_layers, f"{config.layer_name(layer)}.self_attn"
        read, heads = source.weights.read, config.num_attention_heads
        rank, width, rotated = config.q_lora_rank, config.kv_lora_rank, config.qk_rope_head_dim
        unrotated, values = config.qk_nope_head_dim, config.v_head_dim

        row_format = None if source.settings.attention_rows == "bf16" else FP8_FLOAT
        self._latents = CachedRows(f"{prefix}.latents", width, if_native(source, row_format))
        self._rotated_keys = CachedRows(f"{prefix}.rotated_keys", rotated, None) if rotated else None
        kinds = filter(None, [self._latents, self._rotated_keys, indexer.keys if indexer else None])
        self.fields = [field for rows in kinds for field in rows.fields(plain_dtype(source))]

        self._down_widths = [rank, indexer.key_part.outputs if indexer else 0, width, rotated]
        # kv_a_proj_with_mqa comes last, because only its height may not be a multiple of the FP8 scale tile.
        first, last = Part(f"{prefix}.q_a_proj", rank), Part(f"{prefix}.kv_a_proj_with_mqa", width + rotated)
        self._down = Linear(source, config.hidden_size, first, *([indexer.key_part] if indexer else []), last)
        self._query_gain = read(f"{prefix}.q_a_layernorm.weight", (rank,), source.dtype, mean=1)
        self._latent_gain = read(f"{prefix}.kv_a_layernorm.weight", (width,), source.dtype, mean=1)
        self._process_group = source.ranks.tensor
        own = partial(head_range, heads, process_group=self._process_group)
        query, expanded = unrotated + rotated, unrotated + values  # of one head
        self._query = Linear(source, rank, Part(f"{prefix}.q_b_proj", heads * query, own(query)))
        expansion = read_dequantized(source, width, Part(f"{prefix}.kv_b_proj", heads * expanded, own(expanded)))
        by_head = expansion.unflatten(0, (-1, expanded))
        self._into_latent = DenseMatrix(by_head[:, :unrotated].mT.contiguous().flatten(0, 1))
        self._from_latent = DenseMatrix(by_head[:, unrotated:].contiguous().flatten(0, 1))
        self._output = Linear(source, heads * values, Part(f"{prefix}.o_proj", config.hidden_size), columns=own(values))

    def store(self, x: Tensor, batch: Batch, cache: CacheTensors) -> Tensor:
        """Cache the rows of the normed input x [T, hidden]. Returns its query latent, not yet normed."""
        query_latent, index_key, latent, key = self._down(x).split(self._down_widths, 1)
        place, eps = (batch.positions, batch.slots[HISTORY]), self._config.latent_norm_eps
        store_rows(latent, self._latent_gain, eps, None, *place, 1, self._latents.rows(cache))
        if self._rotated_keys:
            store_rows(key, None, eps, self._rotary, *place, 1, self._rotated_keys.rows(cache))
        if self._indexer:
            self._indexer.store(x, index_key, batch, cache)
        return query_latent

    def __call__(
        self, x: Tensor, selection: Tensor | None, batch: Batch, cache: CacheTensors, *, reselects: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the slots attended to: the indexer's choice if it `reselects`, or else `selection`."""
        config, rows = self._config, self._latents.rows(cache)
        latent = rms_norm(self.store(x, batch, cache), self._query_gain, config.latent_norm_eps)
        if self._indexer and reselects:  # a chain of small kernels, while the queries' weights keep memory busy
            await_queries = beside("queries", x, lambda: self._queries(latent, batch))
            selection = self._indexer(x, latent, batch, cache)
            queries = await_queries()
        else:
            queries = self._queries(latent, batch)
        seen: Listed | Paged
        if selection is None:
            seen = Paged(rows, pages(batch, cache, HISTORY), 1, batch.max_context, first=int(self._skips_first))
        else:
            seen = Listed(rows, selection)
        outputs = latent_attention(queries, seen, self._rotated_keys.rows(cache).values if self._rotated_keys else None)
        return self._process_group.all_reduce(self._output(dense_linear(outputs, self._from_latent))), selection

    def _queries(self, latent: Tensor, batch: Batch) -> Queries:
        config = self._config
        heads = self._query(latent).unflatten(1, (-1, config.qk_nope_head_dim + config.qk_rope_head_dim))
        unrotated, turning = heads.split([config.qk_nope_head_dim, config.qk_rope_head_dim], 2)
        absorbed = dense_linear(unrotated, self._into_latent).unflatten(1, (-1, config.kv_lora_rank))
        return Queries(absorbed, turning, self._rotary, batch.positions, config.softmax_scale)
