"""The hybrid decoder, and its cache: a history of keys and values, and a window of snapshots."""

from torch import Tensor

from baton.cache.spec import CacheSpec, Group
from baton.kernels.norm.rms import rms_norm
from baton.models.base import Model, ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deltanet.attention import HISTORY, Attention
from baton.models.deltanet.config import read_config, text_section
from baton.models.deltanet.draft_layer import MtpLayer
from baton.models.deltanet.layer import Layer
from baton.models.deltanet.linear_attention import LinearAttention
from baton.models.deltanet.loading import Loader
from baton.models.deltanet.snapshots import SNAPSHOTS, Snapshots
from baton.models.dense.attention import Places
from baton.models.dense.cached_heads import honoured_row_settings
from baton.models.dense.rotary import Rotary
from baton.models.layers.mtp import LastHiddenStates, MtpDrafter
from baton.models.layers.vocabulary import load_embedding_and_head


def honoured_settings(source: ModelSource) -> set[str]:
    return {"state_dtype"} | honoured_row_settings(source)


def build(source: ModelSource) -> Model:
    return HybridModel(source)


class HybridModel(Model):
    def __init__(self, source: ModelSource) -> None:
        text = text_section(source.config)
        config = read_config(text)
        loader = Loader(source, config)
        self._rotary = Rotary(text, config.head_dim, config.max_position_embeddings, source.device, partial=True)
        self._eps = config.rms_norm_eps
        self._snapshots = Snapshots(source, loader.max_drafts)
        self.vocab_size, self.max_length = config.vocab_size, self._rotary.max_length

        root = loader.root
        self._embedding, self._head = load_embedding_and_head(
            source, f"{root}.embed_tokens", config.vocab_size, config.hidden_size, tied=config.tie_word_embeddings
        )
        self._mixers: list[Attention | LinearAttention] = []
        self._layers: list[Layer] = []
        for index, kind in enumerate(config.layer_types):
            prefix = f"{root}.layers.{index}"
            self._mixers.append(
                Attention(loader, f"{prefix}.self_attn", str(index), self._rotary)
                if kind == "full_attention"
                else LinearAttention(loader, f"{prefix}.linear_attn", str(index), self._snapshots)
            )
            self._layers.append(Layer(loader, prefix, has_experts=config.has_experts(index)))
        self._final_norm = loader.norm(f"{root}.norm", config.hidden_size)

        self._mtp: MtpLayer | None = None
        self._last_hidden = LastHiddenStates(SNAPSHOTS, (config.hidden_size,), source.dtype)
        if loader.loads_mtp:
            self._mtp = MtpLayer(loader, self._rotary, self._embedding, self._head)
            self.drafter = MtpDrafter(self._mtp, self._last_hidden, loader.max_drafts)
        self.cache_spec = self._declare_cache()

    def _declare_cache(self) -> CacheSpec:
        history = [field for mixer in self._mixers if isinstance(mixer, Attention) for field in mixer.fields]
        snapshots = [field for mixer in self._mixers if isinstance(mixer, LinearAttention) for field in mixer.fields]
        if self._mtp:
            history += self._mtp.fields
            snapshots.append(self._last_hidden.field)
        return self._snapshots.cache_spec(Group(HISTORY, "history", tuple(history)), snapshots)

    def forward(self, batch: Batch, cache: CacheTensors) -> Tensor:
        places = Places.of(batch, HISTORY, self._rotary.turns(batch.positions))
        residual = self._embedding.embed(batch.tokens)
        step = self._snapshots.step(batch, cache)
        hidden = rms_norm(residual, self._layers[0].input_norm, self._eps)
        next_norms = [layer.input_norm for layer in self._layers[1:]] + [self._final_norm]
        for mixer, layer, next_norm in zip(self._mixers, self._layers, next_norms, strict=True):
            attended = mixer(hidden, places, cache) if isinstance(mixer, Attention) else mixer(hidden, step, cache)
            hidden, residual = layer.finish(attended, residual, next_norm, batch.rows)
        if self._mtp:
            self._last_hidden.store(hidden, batch, cache)
            self._mtp.store(batch.tokens, self._last_hidden.previous(batch, cache), places, cache)
        return self._head.logits(hidden.index_select(0, batch.outputs))
