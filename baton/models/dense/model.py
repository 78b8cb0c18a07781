"""The dense decoder: pre-norm layers of grouped-query attention and a gated SiLU feed-forward."""

from torch import Tensor

from baton.cache.spec import CacheSpec, Group
from baton.distributed.shards import head_range
from baton.kernels.attention.paged import PagedSequences, paged_attention
from baton.kernels.kv_cache.rotate_and_store import HeadNorms, rotate_and_store
from baton.kernels.norm.rms import add_rms_norm, rms_norm
from baton.models.base import Model, ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.dense.cached_heads import key_value_fields
from baton.models.dense.config import DenseConfig, read_config
from baton.models.dense.rotary import Rotary
from baton.models.layers.feed_forward import FeedForward
from baton.models.layers.linear import Linear, Part
from baton.models.layers.vocabulary import load_embedding_and_head
from baton.models.quantization.method import Mlp

_GROUP = "history"
_DEFAULT_BLOCK_TOKENS = 16


def honoured_settings(source: ModelSource) -> set[str]:
    return set()


def build(source: ModelSource) -> Model:
    return DenseModel(source, read_config(source.config))


def _read_norm(source: ModelSource, name: str, size: int) -> Tensor:
    return source.weights.read(f"{name}.weight", (size,), source.dtype, mean=1, std=0.1)


class Layer:
    def __init__(self, source: ModelSource, config: DenseConfig, index: int) -> None:
        prefix = f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        hidden, inner, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
        self._process_group, kv_heads = source.ranks.tensor, config.num_key_value_heads
        queries, rows = (
            (count * head_dim, head_range(count, head_dim, self._process_group))
            for count in (config.num_attention_heads, kv_heads)
        )
        qkv = (Part(f"{attention}.{name}_proj", *held) for name, held in zip("qkv", (queries, rows, rows), strict=True))
        self.attention_norm = _read_norm(source, f"{prefix}.input_layernorm", hidden)
        self.mlp_norm = _read_norm(source, f"{prefix}.post_attention_layernorm", hidden)
        self._qkv = Linear(source, hidden, *qkv, bias=config.has_qkv_bias)
        output = Part(f"{attention}.o_proj", hidden)
        self._output = Linear(source, queries[0], output, columns=queries[1], bias=config.has_output_bias)
        self.feed_forward = FeedForward(source, mlp, Mlp(hidden, inner), bias=config.mlp_bias)
        self._head_norms = None
        if config.has_head_norms:
            query, key = (_read_norm(source, f"{attention}.{name}", head_dim) for name in ("q_norm", "k_norm"))
            self._head_norms = HeadNorms(query, key, config.rms_norm_eps)
        self.fields = key_value_fields(source, str(index), kv_heads, head_dim)

    def attend(
        self, hidden: Tensor, turns: Tensor, slots: Tensor, sequences: PagedSequences, cache: CacheTensors
    ) -> Tensor:
        keys, values = (cache[field.name] for field in self.fields)
        queries = rotate_and_store(self._qkv(hidden), turns, self._head_norms, keys, values, slots)
        return self._process_group.all_reduce(
            self._output(paged_attention(queries, keys, values, sequences).flatten(1))
        )


class DenseModel(Model):
    def __init__(self, source: ModelSource, config: DenseConfig) -> None:
        self._eps = config.rms_norm_eps
        self._rotary = Rotary(source.config, config.head_dim, config.max_position_embeddings, source.device)
        self._embedding, self._head = load_embedding_and_head(
            source, "model.embed_tokens", config.vocab_size, config.hidden_size, tied=config.tie_word_embeddings
        )
        self._layers = [Layer(source, config, index) for index in range(config.num_hidden_layers)]
        self._final_norm = _read_norm(source, "model.norm", config.hidden_size)
        history = Group(_GROUP, "history", tuple(field for layer in self._layers for field in layer.fields))
        self.cache_spec = CacheSpec(source.settings.block_tokens or _DEFAULT_BLOCK_TOKENS, (history,))
        self.vocab_size = config.vocab_size
        self.max_length = self._rotary.max_length

    def forward(self, batch: Batch, cache: CacheTensors) -> Tensor:
        table, slots = batch.block_tables[_GROUP], batch.slots[_GROUP]
        sequences = PagedSequences(
            table, batch.rows, batch.positions, batch.query_starts, batch.max_query, batch.max_drafts
        )
        turns = self._rotary.turns(batch.positions)
        residual = self._embedding.embed(batch.tokens)
        hidden = rms_norm(residual, self._layers[0].attention_norm, self._eps)
        next_norms = [layer.attention_norm for layer in self._layers[1:]] + [self._final_norm]
        for layer, next_norm in zip(self._layers, next_norms, strict=True):
            attended = layer.attend(hidden, turns, slots, sequences, cache)
            hidden, residual = add_rms_norm(attended, residual, layer.mlp_norm, self._eps)
            hidden, residual = add_rms_norm(layer.feed_forward(hidden), residual, next_norm, self._eps)
        return self._head.logits(hidden.index_select(0, batch.outputs))
