"""DeepSeek-V4.1, whole or as the encoder half that prefill needs under generation-side replay."""

import functools

import torch
from torch import Tensor

from baton.errors import ConfigError
from baton.images import Image
from baton.kernels.gemm.activations import Input
from baton.kernels.mhc import enter_sublayer
from baton.kernels.norm.rms import rms_norm
from baton.models.base import Model, ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek.attention import AttentionState
from baton.models.deepseek.dspark import DSpark, draft_count
from baton.models.deepseek.layer import sublayer_mhc
from baton.models.deepseek.rotary import rotary_tables
from baton.models.deepseek_v41.cache_layout import cache_spec
from baton.models.deepseek_v41.compressor import Compressor
from baton.models.deepseek_v41.config import V41Config, parse_config
from baton.models.deepseek_v41.encoder import Encoder
from baton.models.deepseek_v41.images import ImageSpans
from baton.models.deepseek_v41.layer import Layer
from baton.models.layers.mhc import collapse_streams, select_tokens
from baton.models.layers.token_split import TokenSplit
from baton.models.layers.vocabulary import Vocabulary


def honoured_settings(source: ModelSource) -> set[str]:
    if (source.settings.replay_on_generation or source.encoder_only) and not source.settings.decoder_replay:
        raise ConfigError("model.replay_on_generation: needs model.decoder_replay, which is false")
    replay = {"encoder_replay", "replay_on_generation"}
    return replay | {"lookup_tables"} if parse_config(source.config).engram_layer_ids else replay


def build(source: ModelSource) -> Model:
    return (EncoderOnlyModel if source.encoder_only else WholeModel)(parse_config(source.config), source)


class _EncodingModel(Model):
    def __init__(self, config: V41Config, source: ModelSource) -> None:
        self.cache_spec = cache_spec(config, source, drafts=draft_count(config, source) > 0)
        self.vocab_size = config.vocab_size
        self.max_length = config.max_position_embeddings
        self._config, self._context_group = config, source.ranks.context
        self._rotary = rotary_tables(config, source)
        self._image_spans = config.vision and ImageSpans(config.vision, source, config.hidden_size)
        self.smallest_image = config.vision.blank_image(length=4) if config.vision else None
        self._encoder = Encoder(config, source, self._rotary)
        self.waits_for_device = self._encoder.placement == "mapped"

    def encode_image(self, image: Image) -> Tensor:
        return self._image_spans(image) if self._image_spans else super().encode_image(image)

    def _no_logits(self, batch: Batch) -> Tensor:
        return batch.tokens.new_empty(0, self.vocab_size, dtype=torch.float32)


class EncoderOnlyModel(_EncodingModel):
    """The encoder, and only those decoder weights that turn its output into history."""

    def __init__(self, config: V41Config, source: ModelSource) -> None:
        super().__init__(config, source)
        self._decoder_entry = sublayer_mhc(config, source, config.decoder_start, "attn")
        self._compressor = Compressor(config, source, config.decoder_start, self._rotary.stretched)

    def forward(self, batch: Batch, cache: CacheTensors) -> Tensor:
        split = TokenSplit(batch, self._context_group)
        streams, _ = self._encoder(split, cache)
        self._compressor(enter_sublayer(streams, self._decoder_entry)[0].values, split, cache)
        return self._no_logits(batch)


class WholeModel(_EncodingModel):
    drafter: DSpark | None

    def __init__(self, config: V41Config, source: ModelSource) -> None:
        super().__init__(config, source)
        read, hidden = source.weights.read, config.hidden_size
        layers = range(config.decoder_start, config.num_hidden_layers)
        self._decoder = {index: Layer(config, source, index, self._rotary) for index in layers}
        self._norm_gain = read("norm.weight", (hidden,), source.dtype, mean=1)
        self._head = Vocabulary(source, "head", config.vocab_size, hidden)
        if draft_count(config, source):
            stages = [Layer(config, source, stage, self._rotary) for stage in config.draft_stages]
            shared = self._encoder.embedding, self._head
            self.drafter = DSpark(config, source, stages, collapse_streams, *shared, ("embed", "head"))

    def forward(self, batch: Batch, cache: CacheTensors) -> Tensor:
        config, split = self._config, TokenSplit(batch, self._context_group)
        streams, in_image = self._encoder(split, cache)
        first = self._decoder[config.decoder_start]
        x, streams = first.before_attention(streams)
        first.attention.write_history(x.values, split, cache)
        if batch.tail is not None and (kept := batch.tail_tokens) is not None:
            # Bounded replay: history is complete, so tokens before their floor have nothing left to do.
            if len(kept) == 0:
                return self._no_logits(batch)
            tail = TokenSplit(batch.tail, self._context_group)
            redeal = functools.partial(split.redeal, indices=kept, into=tail)
            split, x, streams = tail, Input(redeal(x.values)), select_tokens(streams, redeal)
            in_image = None if in_image is None else in_image.index_select(0, kept)
        own, in_image, state, target_states = split.own, split.take_any(in_image), AttentionState(split=split), []
        for index, layer in self._decoder.items():
            if layer is not first:
                x, streams = layer.before_attention(streams)
            if self.drafter and index in config.dspark_target_layer_ids:
                target_states.append(streams.values.mean(1))
            streams = layer.after_attention(layer.attention(x, own, cache, state), streams, own.rows, in_image)
        if self.drafter:
            self.drafter.write_context(target_states, split, cache)
        hidden = split.select(collapse_streams(streams), batch.outputs)
        return self._head.logits(rms_norm(hidden, self._norm_gain, config.rms_norm_eps))
