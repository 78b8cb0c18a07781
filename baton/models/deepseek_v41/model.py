"""DeepSeek-V4.1's text model."""

import re

import torch
from torch import Tensor

from baton.kernels.rms_norm import rms_norm
from baton.models.base import Model, ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek_v41.attention import Attention, AttentionState
from baton.models.deepseek_v41.cache_layout import cache_spec
from baton.models.deepseek_v41.config import V41Config, parse_config
from baton.models.deepseek_v41.engram import Engram, EngramAddresses
from baton.models.deepseek_v41.layer import Layer
from baton.models.deepseek_v41.rotary import rotary_tables
from baton.models.layers.head import project_logits
from baton.models.layers.mhc import collapse_streams, select_tokens, start_streams

_DRAFT_OR_IMAGE_TENSOR = re.compile(
    r"(mtp|vision|aligner)\..+|image_(start|end|newline)|layers\.\d+\.ffn\.gate\.bias_vl"
)


def build(source: ModelSource) -> Model:
    model = V41Model(parse_config(source.config), source)
    source.weights.finish(lambda name: _DRAFT_OR_IMAGE_TENSOR.fullmatch(name) is not None)
    return model


class V41Model(Model):
    def __init__(self, config: V41Config, source: ModelSource) -> None:
        self.cache_spec = cache_spec(config, source)
        self.vocab_size = config.vocab_size
        self.max_length = config.max_position_embeddings
        self._config = config
        self._engram_addresses = EngramAddresses(config, source)
        rotary = rotary_tables(config, source)

        read, hidden = source.weights.read, config.hidden_size
        self._embedding = read("embed.weight", (config.vocab_size, hidden), source.dtype, std=1)
        self._engrams: dict[int, Engram] = {}
        self._layers: list[tuple[Attention, Layer]] = []
        for index in range(config.num_hidden_layers):
            if index in config.engram_layer_ids:
                self._engrams[index] = Engram(config, source, index)
            attention = Attention(config, source, index, rotary)
            layer = Layer(
                config, source, f"layers.{index}", experts=config.n_routed_experts, top_k=config.num_experts_per_tok
            )
            self._layers.append((attention, layer))
        self._norm_gain = read("norm.weight", (hidden,), source.dtype, mean=1)
        self._head = read("head.weight", (config.vocab_size, hidden), source.dtype, std=hidden**-0.5)

    def forward(self, batch: Batch, cache: CacheTensors) -> Tensor:
        outputs = batch.outputs
        addresses = self._engram_addresses(batch, cache)
        streams = start_streams(self._embedding.index_select(0, batch.tokens))
        state = AttentionState()
        for index, (attention, layer) in enumerate(self._layers):
            if index in self._engrams:
                streams = self._engrams[index](streams, addresses[index])
            x, streams = layer.before_attention(streams)
            attention.write_history(x, batch, cache)
            if index == self._config.decoder_start and batch.tail is not None and batch.tail_tokens is not None:
                # Bounded replay: history is complete, so tokens before their floor have nothing left to do.
                if len(batch.tail_tokens) == 0:
                    return x.new_empty(0, self.vocab_size, dtype=torch.float32)
                x, streams = x.index_select(0, batch.tail_tokens), select_tokens(streams, batch.tail_tokens)
                batch, state = batch.tail, AttentionState()
            streams = layer.after_attention(attention(x, batch, cache, state), streams)
        hidden = collapse_streams(streams).index_select(0, outputs)
        return project_logits(rms_norm(hidden, self._norm_gain, self._config.rms_norm_eps), self._head)
