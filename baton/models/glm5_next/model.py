"""The decoder, and its cache: a history of the sparse layers' rows, and a window of snapshots."""

from torch import Tensor

from baton.cache.spec import Group
from baton.kernels.mhc import enter_sublayer
from baton.kernels.norm.rms import rms_norm
from baton.models.base import Model, ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek_v32 import model as v32
from baton.models.deepseek_v32.attention import Attention
from baton.models.deepseek_v32.draft_layer import MtpLayer, loads_mtp
from baton.models.deepseek_v32.indexer import HISTORY
from baton.models.deepseek_v32.layer import load_mlp, read_gain
from baton.models.deltanet.snapshots import SNAPSHOTS, Snapshots
from baton.models.glm5_next.config import Glm5NextConfig, parse_config
from baton.models.glm5_next.indexer import PooledIndexer
from baton.models.glm5_next.linear_attention import LinearAttention
from baton.models.layers.mhc import average_streams, load_mhc, start_streams
from baton.models.layers.mtp import DEFAULT_DRAFTS, LastHiddenStates, MtpDrafter
from baton.models.layers.vocabulary import load_embedding_and_head


def honoured_settings(source: ModelSource) -> set[str]:
    return v32.honoured_settings(source) | {"state_dtype"}


def build(source: ModelSource) -> Model:
    return Glm5NextModel(parse_config(source), source)


class Layer:
    def __init__(
        self, config: Glm5NextConfig, source: ModelSource, index: int, attention: Attention | LinearAttention
    ) -> None:
        self.attention, self.mlp = attention, load_mlp(config, source, index)
        self.attention_mhc, self.mlp_mhc = (
            load_mhc(
                source,
                config.layer_name(index),
                sublayer,
                width=config.hidden_size,
                norm_eps=config.rms_norm_eps,
                gate_eps=config.hc_eps,
                rounds=config.hc_sinkhorn_iters,
                norm=norm,
            )._replace(reads_own_gates=True)
            for sublayer, norm in (("attn", "input_layernorm"), ("ffn", "post_attention_layernorm"))
        )


class Glm5NextModel(Model):
    def __init__(self, config: Glm5NextConfig, source: ModelSource) -> None:
        self.vocab_size, self.max_length = config.vocab_size, config.max_position_embeddings
        self._eps, hidden, has_mtp = config.rms_norm_eps, config.hidden_size, loads_mtp(config, source)
        drafts = source.speculation.drafts(DEFAULT_DRAFTS if has_mtp else 0)
        self._snapshots, history, snapshots = Snapshots(source, drafts), [], []

        def sparse(layer: int) -> Attention:
            indexer = PooledIndexer(config, source, layer) if config.has_indexer(layer) else None
            attention = Attention(config, source, layer, None, indexer)
            history.extend(attention.fields)
            snapshots.extend([indexer.pending] if indexer else [])
            return attention

        def linear(layer: int) -> LinearAttention:
            attention = LinearAttention(config, source, layer, self._snapshots)
            snapshots.extend(attention.fields)
            return attention

        self._embedding, self._head = load_embedding_and_head(
            source, f"{config.root}.embed_tokens", config.vocab_size, hidden, tied=config.tie_word_embeddings, std=1
        )
        self._layers = [
            Layer(config, source, index, linear(index) if config.is_linear(index) else sparse(index))
            for index in range(config.num_hidden_layers)
        ]
        self._final_gain = read_gain(config, source, f"{config.root}.norm")

        self._mtp: MtpLayer | None = None
        self._last_hidden = LastHiddenStates(SNAPSHOTS, (hidden,), source.dtype)
        if has_mtp:
            self._mtp = MtpLayer(config, source, sparse(config.num_hidden_layers), self._embedding, self._head)
            self.drafter = MtpDrafter(self._mtp, self._last_hidden, drafts)
            snapshots.append(self._last_hidden.field)
        self.cache_spec = self._snapshots.cache_spec(Group(HISTORY, "history", tuple(history)), snapshots)

    def forward(self, batch: Batch, cache: CacheTensors) -> Tensor:
        step, selection = self._snapshots.step(batch, cache), None
        streams = start_streams(self._embedding.embed(batch.tokens))
        for layer in self._layers:
            (x, _), streams = enter_sublayer(streams, layer.attention_mhc)
            if isinstance(layer.attention, LinearAttention):
                attended = layer.attention(x, step, cache)
            else:
                attended, selection = layer.attention(x, selection, batch, cache)
            (x, _), streams = enter_sublayer(streams._replace(pending=attended), layer.mlp_mhc)
            streams = streams._replace(pending=layer.mlp(x, rows=batch.rows))
        hidden = rms_norm(average_streams(streams), self._final_gain, self._eps)
        if self._mtp:
            self._last_hidden.store(hidden, batch, cache)
            self._mtp.store(self._last_hidden.previous(batch, cache), batch, cache)
        return self._head.logits(hidden.index_select(0, batch.outputs))
