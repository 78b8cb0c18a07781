"""The checkpoint's multi-token prediction layer, which goes on from all four residual streams."""

import torch
from torch import Tensor

from baton.kernels.gemm.activations import Input
from baton.kernels.kv_cache.slot_lists import window_slots
from baton.kernels.mhc import Streams, enter_sublayer
from baton.kernels.mhc.reference import STREAMS
from baton.kernels.norm.rms import rms_norm
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek.attention import AttentionState
from baton.models.deepseek.cached_rows import pages
from baton.models.deepseek.rotary import RotaryTables
from baton.models.deepseek_v4.cache_layout import WINDOW
from baton.models.deepseek_v4.config import V4Config
from baton.models.deepseek_v4.layer import Layer, head_mhc
from baton.models.layers.linear import Linear, Part
from baton.models.layers.mhc import start_streams
from baton.models.layers.vocabulary import Vocabulary


def loads_mtp(config: V4Config, source: ModelSource) -> bool:
    declared = config.num_nextn_predict_layers > 0 and not config.dspark_block_size
    return declared and source.speculation.method == "auto" and not source.weights.lacks("mtp.0.attn_norm.weight")


class MtpLayer:
    def __init__(
        self, config: V4Config, source: ModelSource, rotary: RotaryTables, embedding: Vocabulary, head: Vocabulary
    ) -> None:
        self._config, self._embedding, self._head = config, embedding, head
        hidden = config.hidden_size
        self._embedding_gain, self._hidden_gain = (
            source.weights.read(f"mtp.0.{side}norm.weight", (hidden,), source.dtype, mean=1) for side in "eh"
        )
        self._from_embedding, self._from_hidden = (
            Linear(source, hidden, Part(f"mtp.0.{side}_proj", hidden)) for side in "eh"
        )
        self._layer = Layer(config, source, config.num_hidden_layers, rotary)
        self._head_mhc = head_mhc(config, source, "mtp.0.")

    def store(self, embeddings: Tensor, previous: Tensor, batch: Batch, cache: CacheTensors) -> None:
        self._layer.attention.write_window_alone(self._enter(embeddings, previous)[0], batch, cache)

    def __call__(self, batch: Batch, previous: Tensor, cache: CacheTensors) -> tuple[Tensor, Tensor]:
        seen = window_slots(pages(batch, cache, WINDOW), self._config.sliding_window, torch.ones_like(batch.positions))
        x, streams = self._enter(self._embedding.embed(batch.tokens), previous)
        attended = self._layer.attention(x, batch, cache, AttentionState({WINDOW: seen}))
        hidden, streams = enter_sublayer(self._layer.after_attention(attended, streams, batch.rows), self._head_mhc)
        return streams.values, self._head.logits(hidden.values)

    def _enter(self, embeddings: Tensor, previous: Tensor) -> tuple[Input, Streams]:
        eps = self._config.rms_norm_eps
        embedded = self._from_embedding(rms_norm(embeddings, self._embedding_gain, eps))
        carried = self._from_hidden(rms_norm(previous.flatten(0, 1), self._hidden_gain, eps))
        return self._layer.before_attention(start_streams(carried.unflatten(0, (-1, STREAMS)) + embedded[:, None]))
