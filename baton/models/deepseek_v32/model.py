"""The decoder, and its cache: a history of every layer's rows, and for MTP the latest hidden state."""

from torch import Tensor

from baton.cache.spec import CacheSpec, Group
from baton.kernels.rms_norm import rms_norm
from baton.models.base import Model, ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek.cached_rows import plain_dtype
from baton.models.deepseek.rotary import rotary_table
from baton.models.deepseek_v32.attention import HISTORY
from baton.models.deepseek_v32.config import V32Config, parse_config
from baton.models.deepseek_v32.draft_layer import MtpLayer
from baton.models.deepseek_v32.layer import Layer, read_gain
from baton.models.layers.head import project_logits
from baton.models.layers.mtp import DEFAULT_DRAFTS, HiddenTrail, MtpDrafter

_TRAIL = "trail"
_DEFAULT_BLOCK_TOKENS = 64


def build(source: ModelSource) -> Model:
    config = parse_config(source.config)
    model = V32Model(config, source)
    mtp = f"model.layers.{config.num_hidden_layers}."
    unused: tuple[str, ...] = (f"{mtp}embed_tokens.", f"{mtp}shared_head.head.")  # copies of the backbone's
    if config.num_nextn_predict_layers and model.drafter is None:
        unused = (mtp,)
    source.weights.finish(lambda name: name.startswith(unused))
    return model


class V32Model(Model):
    def __init__(self, config: V32Config, source: ModelSource) -> None:
        self.vocab_size, self.max_length = config.vocab_size, config.max_position_embeddings
        self._eps, read, hidden = config.rms_norm_eps, source.weights.read, config.hidden_size
        rotary = rotary_table(source, config.rope_theta, config.rope_scaling, config.qk_rope_head_dim, self.max_length)
        self._embedding = read("model.embed_tokens.weight", (config.vocab_size, hidden), source.dtype, std=1)
        self._layers = [Layer(config, source, index, rotary) for index in range(config.num_hidden_layers)]
        self._gains = [layer.input_gain for layer in self._layers] + [read_gain(config, source, "model.norm")]
        self._head = read("lm_head.weight", (config.vocab_size, hidden), source.dtype, std=hidden**-0.5)

        self._mtp: MtpLayer | None = None
        self._trail = HiddenTrail(_TRAIL, (hidden,), source.dtype)
        shipped = not source.weights.lacks(f"model.layers.{config.num_hidden_layers}.input_layernorm.weight")
        if config.num_nextn_predict_layers and shipped and source.speculation.method == "auto":
            self._mtp = MtpLayer(config, source, rotary, self._embedding, self._head)
            self.drafter = MtpDrafter(self._mtp, self._trail, source.speculation.drafts(DEFAULT_DRAFTS))
        self.cache_spec = self._declare_cache(source)

    def _declare_cache(self, source: ModelSource) -> CacheSpec:
        layers = [*self._layers, self._mtp.layer] if self._mtp else self._layers
        kinds = [rows for layer in layers for rows in layer.attention.cached]
        groups = [Group(HISTORY, "history", tuple(each for rows in kinds for each in rows.fields(plain_dtype(source))))]
        if self._mtp:
            groups.append(Group(_TRAIL, "window", (self._trail.field,), lookback=1))
        return CacheSpec(source.settings.block_tokens or _DEFAULT_BLOCK_TOKENS, tuple(groups))

    def forward(self, batch: Batch, cache: CacheTensors) -> Tensor:
        residual = self._embedding.index_select(0, batch.tokens)
        hidden = rms_norm(residual, self._gains[0], self._eps)
        for layer, next_gain in zip(self._layers, self._gains[1:], strict=True):
            hidden, residual = layer(hidden, residual, next_gain, batch, cache)
        if self._mtp:
            self._trail.store(hidden, batch, cache)
            self._mtp.store(self._trail.previous(batch, cache), batch, cache)
        return project_logits(hidden.index_select(0, batch.outputs), self._head)
