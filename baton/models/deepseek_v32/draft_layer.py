"""The checkpoint's multi-token prediction layer.

It shares the backbone's embedding and head, unless it stores others.
"""

import torch
from torch import Tensor

from baton.kernels.gemm.dense import DenseMatrix, dense_linear
from baton.kernels.norm.rms import rms_norm
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek_v32.attention import Attention
from baton.models.deepseek_v32.config import V32Config
from baton.models.deepseek_v32.layer import Layer, read_gain
from baton.models.layers.vocabulary import Vocabulary, has_own_values


def loads_mtp(config: V32Config, source: ModelSource) -> bool:
    shipped = not source.weights.lacks(f"{config.layer_name(config.num_hidden_layers)}.input_layernorm.weight")
    return config.num_nextn_predict_layers > 0 and shipped and source.speculation.method == "auto"


class MtpLayer:
    def __init__(
        self, config: V32Config, source: ModelSource, attention: Attention, embedding: Vocabulary, head: Vocabulary
    ) -> None:
        prefix, hidden = config.layer_name(config.num_hidden_layers), config.hidden_size
        self._embedding, self._head, self._eps = embedding, head, config.rms_norm_eps
        if has_own_values(source, f"{prefix}.embed_tokens", f"{config.root}.embed_tokens"):
            self._embedding = Vocabulary(source, f"{prefix}.embed_tokens", config.vocab_size, hidden)
        if has_own_values(source, f"{prefix}.shared_head.head", "lm_head"):
            self._head = Vocabulary(source, f"{prefix}.shared_head.head", config.vocab_size, hidden)
        self._embedding_gain, self._hidden_gain, self._final_gain = (
            read_gain(config, source, f"{prefix}.{name}") for name in ("enorm", "hnorm", "shared_head.norm")
        )
        shape = hidden, 2 * hidden
        self._join = source.quantization.read_floats(f"{prefix}.eh_proj", *shape)
        self.layer = Layer(config, source, config.num_hidden_layers, attention)
        self._reselects = not config.index_share_for_mtp_iteration

    def store(self, previous: Tensor, batch: Batch, cache: CacheTensors) -> None:
        self.layer.attention.store(self._enter(batch.tokens, previous)[0], batch, cache)

    def __call__(
        self, batch: Batch, carried: Tensor | tuple[Tensor, Tensor | None], cache: CacheTensors
    ) -> tuple[tuple[Tensor, Tensor | None], Tensor]:
        """One depth hands the next its hidden state and its selection."""
        previous, selection = (carried, None) if isinstance(carried, Tensor) else carried
        x, residual = self._enter(batch.tokens, previous)
        reselects = self._reselects or selection is None
        attended, selection = self.layer.attention(x, selection, batch, cache, reselects=reselects)
        hidden, _ = self.layer.finish(attended, residual, self._final_gain, batch.rows)
        return (hidden, selection), self._head.logits(hidden)

    def _enter(self, tokens: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """The attention's input, and the residual stream."""
        embedded = rms_norm(self._embedding.embed(tokens), self._embedding_gain, self._eps)
        joined = torch.cat([embedded, rms_norm(previous, self._hidden_gain, self._eps)], 1)
        residual = dense_linear(joined, DenseMatrix(self._join))
        return rms_norm(residual, self.layer.input_gain, self._eps), residual
