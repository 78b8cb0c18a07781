"""The checkpoint's multi-token prediction layer. It shares the backbone's embedding and head."""

import torch
from torch import Tensor

from baton.kernels.norm.rms import rms_norm
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deltanet.attention import HISTORY, Attention
from baton.models.deltanet.layer import Layer
from baton.models.deltanet.loading import Loader
from baton.models.dense.attention import Places
from baton.models.dense.rotary import Rotary
from baton.models.layers.linear import Linear, Part
from baton.models.layers.vocabulary import Vocabulary


class MtpLayer:
    def __init__(self, loader: Loader, rotary: Rotary, embedding: Vocabulary, head: Vocabulary) -> None:
        config, hidden = loader.config, loader.config.hidden_size
        self._rotary, self._embedding, self._head, self._eps = rotary, embedding, head, config.rms_norm_eps
        self._embedding_norm = loader.norm("mtp.pre_fc_norm_embedding", hidden)
        self._hidden_norm = loader.norm("mtp.pre_fc_norm_hidden", hidden)
        self._join = Linear(loader.source, 2 * hidden, Part("mtp.fc", hidden))
        self._attention = Attention(loader, "mtp.layers.0.self_attn", "mtp", rotary, stores_alone=True)
        self._layer = Layer(loader, "mtp.layers.0", has_experts=config.num_experts > 0)
        self._final_norm = loader.norm("mtp.norm", hidden)
        self.fields = self._attention.fields

    def store(self, tokens: Tensor, previous: Tensor, places: Places, cache: CacheTensors) -> None:
        self._attention.store(self._enter(tokens, previous)[0], places, cache)

    def __call__(self, batch: Batch, previous: Tensor, cache: CacheTensors) -> tuple[Tensor, Tensor]:
        hidden, residual = self._enter(batch.tokens, previous)
        places = Places.of(batch, HISTORY, self._rotary.turns(batch.positions), skips_first=True)
        attended = self._attention(hidden, places, cache)
        hidden, _ = self._layer.finish(attended, residual, self._final_norm, batch.rows)
        return hidden, self._head.logits(hidden)

    def _enter(self, tokens: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """The attention's input, and the residual stream."""
        embedded = rms_norm(self._embedding.embed(tokens), self._embedding_norm, self._eps)
        residual = self._join(torch.cat([embedded, rms_norm(previous, self._hidden_norm, self._eps)], 1))
        return rms_norm(residual, self._layer.input_norm, self._eps), residual
