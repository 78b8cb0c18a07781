"""The decoder, and its cache: a history of every layer's rows, and for MTP the latest hidden state."""

from torch import Tensor

from baton.cache.spec import CacheSpec, Group
from baton.errors import ConfigError
from baton.kernels.norm.rms import rms_norm
from baton.models.base import Model, ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek.rotary import rotary_table
from baton.models.deepseek_v32.attention import Attention
from baton.models.deepseek_v32.config import V32Config, parse_config
from baton.models.deepseek_v32.draft_layer import MtpLayer, loads_mtp
from baton.models.deepseek_v32.indexer import HISTORY, TokenIndexer
from baton.models.deepseek_v32.layer import Layer, read_gain
from baton.models.layers.mtp import DEFAULT_DRAFTS, LastHiddenStates, MtpDrafter
from baton.models.layers.vocabulary import load_embedding_and_head

_LAST_HIDDEN = "trail"
_DEFAULT_BLOCK_TOKENS = 64


def honoured_settings(source: ModelSource) -> set[str]:
    model_type = source.config["model_type"]
    if source.settings.attention_rows == "fp4":
        raise ConfigError(f"model.attention_rows: {model_type} supports bf16 and fp8, not fp4")
    return {"attention_rows"} if model_type == "deepseek_v3" else {"attention_rows", "index_rows"}


def build(source: ModelSource) -> Model:
    return V32Model(parse_config(source.config), source)


class V32Model(Model):
    def __init__(self, config: V32Config, source: ModelSource) -> None:
        self.vocab_size, self.max_length = config.vocab_size, config.max_position_embeddings
        self._eps, hidden = config.rms_norm_eps, config.hidden_size
        rotary = rotary_table(source, config.rope_theta, config.rope_scaling, config.qk_rope_head_dim, self.max_length)

        def attention(layer: int) -> Attention:
            prefix, drafts = f"{config.layer_name(layer)}.self_attn.indexer", layer == config.num_hidden_layers
            indexer = TokenIndexer(config, source, prefix, rotary, drafts) if config.has_indexer(layer) else None
            return Attention(config, source, layer, rotary, indexer)

        self._embedding, self._head = load_embedding_and_head(
            source, "model.embed_tokens", config.vocab_size, hidden, tied=config.tie_word_embeddings, std=1
        )
        self._layers = [Layer(config, source, index, attention(index)) for index in range(config.num_hidden_layers)]
        self._gains = [layer.input_gain for layer in self._layers] + [read_gain(config, source, "model.norm")]

        self._mtp: MtpLayer | None = None
        self._last_hidden = LastHiddenStates(_LAST_HIDDEN, (hidden,), source.dtype)
        if loads_mtp(config, source):
            self._mtp = MtpLayer(config, source, attention(config.num_hidden_layers), self._embedding, self._head)
            self.drafter = MtpDrafter(self._mtp, self._last_hidden, source.speculation.drafts(DEFAULT_DRAFTS))
        self.cache_spec = self._declare_cache(source)

    def _declare_cache(self, source: ModelSource) -> CacheSpec:
        layers = [*self._layers, self._mtp.layer] if self._mtp else self._layers
        groups = [Group(HISTORY, "history", tuple(field for layer in layers for field in layer.attention.fields))]
        if self._mtp:
            groups.append(Group(_LAST_HIDDEN, "window", (self._last_hidden.field,), lookback=1))
        return CacheSpec(source.settings.block_tokens or _DEFAULT_BLOCK_TOKENS, tuple(groups))

    def forward(self, batch: Batch, cache: CacheTensors) -> Tensor:
        residual = self._embedding.embed(batch.tokens)
        hidden, selection = rms_norm(residual, self._gains[0], self._eps), None
        for layer, next_gain in zip(self._layers, self._gains[1:], strict=True):
            attended, selection = layer.attention(hidden, selection, batch, cache)
            hidden, residual = layer.finish(attended, residual, next_gain, batch.rows)
        if self._mtp:
            self._last_hidden.store(hidden, batch, cache)
            self._mtp.store(self._last_hidden.previous(batch, cache), batch, cache)
        return self._head.logits(hidden.index_select(0, batch.outputs))
