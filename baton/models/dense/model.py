"""The dense decoder: pre-norm layers of grouped-query attention and a feed-forward layer.

Families with experts give it another feed-forward layer.
"""

from collections.abc import Callable

from torch import Tensor

from baton.cache.spec import CacheSpec, Group
from baton.kernels.norm.rms import add_rms_norm, rms_norm
from baton.models.base import Model, ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.dense.attention import Attention, Places, read_norm
from baton.models.dense.cached_heads import honoured_row_settings
from baton.models.dense.config import DenseConfig, read_config
from baton.models.dense.rotary import Rotary
from baton.models.layers.feed_forward import FeedForward
from baton.models.layers.moe import MoE
from baton.models.layers.vocabulary import load_embedding_and_head
from baton.models.quantization.method import Mlp

LoadMlp = Callable[[int, str], FeedForward | MoE]  # (a layer, its tensors' prefix) -> its feed-forward layer

_HISTORY, _WINDOW = "history", "window"
_DEFAULT_BLOCK_TOKENS = 16


def honoured_settings(source: ModelSource) -> set[str]:
    return honoured_row_settings(source)


def build(source: ModelSource) -> Model:
    config = read_config(source.config, DenseConfig)
    mlp = Mlp(config.hidden_size, config.intermediate_size)
    return Decoder(source, config, lambda _, prefix: FeedForward(source, prefix, mlp, bias=config.mlp_bias))


class Layer:
    def __init__(self, source: ModelSource, config: DenseConfig, index: int, load_mlp: LoadMlp) -> None:
        prefix = f"model.layers.{index}"
        self.window = config.window(index)
        self.attention_norm = read_norm(source, f"{prefix}.input_layernorm", config.hidden_size)
        self.mlp_norm = read_norm(source, f"{prefix}.post_attention_layernorm", config.hidden_size)
        self.attention = Attention(source, config, f"{prefix}.self_attn", str(index))
        self.mlp = load_mlp(index, f"{prefix}.mlp")


class Decoder(Model):
    def __init__(self, source: ModelSource, config: DenseConfig, load_mlp: LoadMlp) -> None:
        self._eps = config.rms_norm_eps
        self._rotary = Rotary(
            config.with_rotary_defaults(source.config), config.head_dim, config.max_position_embeddings, source.device
        )
        self._embedding, self._head = load_embedding_and_head(
            source, "model.embed_tokens", config.vocab_size, config.hidden_size, tied=config.tie_word_embeddings
        )
        self._layers = [Layer(source, config, index, load_mlp) for index in range(config.num_hidden_layers)]
        self._final_norm = read_norm(source, "model.norm", config.hidden_size)
        # Only the tokens that have outputs need the last MLP, but ranks that share experts must bring equally many.
        self._skips_last_mlp = not source.ranks.attention_dp
        self.vocab_size, self.max_length = config.vocab_size, self._rotary.max_length

        # A cache needs a history. If every layer slides, their rows are kept as one.
        self._groups: dict[int, Group] = {}  # by the layers' window
        for window in sorted({layer.window for layer in self._layers}):
            fields = tuple(
                field for layer in self._layers if layer.window == window for field in layer.attention.fields
            )
            sliding = Group(_WINDOW, "window", fields, lookback=window - 1)
            self._groups[window] = sliding if self._groups else Group(_HISTORY, "history", fields)
        self.cache_spec = CacheSpec(source.settings.block_tokens or _DEFAULT_BLOCK_TOKENS, tuple(self._groups.values()))

    def forward(self, batch: Batch, cache: CacheTensors) -> Tensor:
        turns = self._rotary.turns(batch.positions)
        places = {window: Places.of(batch, group.name, turns, window=window) for window, group in self._groups.items()}
        residual = self._embedding.embed(batch.tokens)
        hidden = rms_norm(residual, self._layers[0].attention_norm, self._eps)
        next_norms = [layer.attention_norm for layer in self._layers[1:]] + [self._final_norm]
        for layer, next_norm in zip(self._layers, next_norms, strict=True):
            attended = layer.attention(hidden, places[layer.window], cache)
            if layer is self._layers[-1] and self._skips_last_mlp:
                attended, residual = (each.index_select(0, batch.outputs) for each in (attended, residual))
            hidden, residual = add_rms_norm(attended, residual, layer.mlp_norm, self._eps)
            hidden, residual = add_rms_norm(layer.mlp.terms(hidden, rows=batch.rows), residual, next_norm, self._eps)
        return self._head.logits(hidden if self._skips_last_mlp else hidden.index_select(0, batch.outputs))
