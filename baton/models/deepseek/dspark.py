"""DSpark: drafts a whole block of tokens in one pass, from the backbone's states at a few late layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from baton.errors import ConfigError
from baton.kernels.gemm.dense import DenseMatrix, dense_linear
from baton.kernels.kv_cache.slot_lists import window_slots
from baton.kernels.mhc import Streams
from baton.kernels.norm.rms import rms_norm
from baton.models.base import Choose, ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek.attention import AttentionState, WindowAttention
from baton.models.deepseek.cached_rows import pages
from baton.models.deepseek.config import StreamConfig
from baton.models.deepseek.layer import StreamLayer
from baton.models.layers.linear import Linear, Part
from baton.models.layers.mhc import start_streams
from baton.models.layers.token_split import TokenSplit
from baton.models.layers.vocabulary import Vocabulary


def draft_count(config: StreamConfig, source: ModelSource) -> int:
    """How many of DSpark's drafts a round verifies; 0 if it is not to be loaded."""
    if source.speculation.method != "auto" or source.encoder_only:
        return 0
    # Some conversions drop the draft tensors and keep the config as it was.
    if not config.draft_stages or source.weights.lacks("mtp.0.main_norm.weight"):
        return 0
    count = source.speculation.drafts(config.dspark_block_size)
    if count > config.dspark_block_size:
        raise ConfigError(
            f"speculation.draft_tokens: {count} is more than the {config.dspark_block_size} "
            "that the checkpoint's draft model proposes"
        )
    return count


class DSpark:
    def __init__(
        self,
        config: StreamConfig,
        source: ModelSource,
        stages: Sequence[StreamLayer[WindowAttention]],
        collapse: Callable[[Streams], Tensor],
        embedding: Vocabulary,
        head: Vocabulary,
        markov_names: tuple[str, str],
    ) -> None:
        """`markov_names` are those of the Markov head's embedding and projection."""
        self._stages, self._collapse = stages, collapse
        self.tokens, self.reach = draft_count(config, source), config.dspark_block_size
        self._config, self._embedding, self._head = config, embedding, head
        self._offsets = torch.arange(self.reach, dtype=torch.int32, device=source.device)
        self._is_noise = self._offsets > 0

        read, hidden, rank = source.weights.read, config.hidden_size, config.dspark_markov_rank
        names = [config.layer_name(stage) for stage in config.draft_stages]
        first, last = names[0], names[-1]
        features = len(config.dspark_target_layer_ids) * hidden
        self._context = Linear(source, features, Part(f"{first}.main_proj", hidden))
        self._context_gain = read(f"{first}.main_norm.weight", (hidden,), source.dtype, mean=1)
        self._context_rows = Linear(source, hidden, *(Part(f"{name}.attn.wkv", config.head_dim) for name in names))
        self._norm_gain = read(f"{last}.norm.weight", (hidden,), source.dtype, mean=1)
        # The Markov head's matrices are replicated on every rank: they are narrow, and shards would cost two
        # collectives for each draft.
        self._markov_embedding, self._markov_head = (
            source.quantization.read_floats(f"{last}.markov_head.{name}", config.vocab_size, rank, std=std)
            for name, std in zip(markov_names, (1, rank**-0.5), strict=True)
        )
        shape = 1, hidden + rank
        self._confidence = read(f"{last}.confidence_head.proj.weight", shape, torch.float32, std=shape[1] ** -0.5)

    def write_context(self, target_states: list[Tensor], split: TokenSplit, cache: CacheTensors) -> None:
        """Fill every stage's window from the stream means [T, hidden] at the target layers."""
        context = rms_norm(self._context(torch.cat(target_states, 1)), self._context_gain, self._config.rms_norm_eps)
        by_stage = split.gather(self._context_rows(context)).split(self._config.head_dim, 1)
        for stage, rows in zip(self._stages, by_stage, strict=True):
            stage.attention.write_window(rows, split.whole, cache)

    def draft(self, anchors: Batch, cache: CacheTensors, choose: Choose) -> tuple[Tensor, Tensor]:
        hidden = self._run_block(anchors, cache).unflatten(0, (-1, self.reach))[:, : self.tokens]
        normed = rms_norm(hidden.flatten(0, 1), self._norm_gain, self._config.rms_norm_eps)
        logits = self._head.logits(normed).unflatten(0, (-1, self.tokens))
        chain, links = [anchors.tokens], []
        for depth in range(self.tokens):
            links.append(self._markov_embedding.index_select(0, chain[-1]))
            markov = dense_linear(links[-1], DenseMatrix(self._markov_head), float32=True)
            chain.append(choose(markov.add_(logits[:, depth]), depth))
        confidence = (torch.cat([hidden, torch.stack(links, 1)], 2) * self._confidence).sum(2)
        return torch.stack(chain[1:], 1), confidence.sigmoid()

    def _run_block(self, anchors: Batch, cache: CacheTensors) -> Tensor:
        """Hidden states [S * reach, hidden] of each anchor and the noise tokens after it."""
        window, size = self._config.sliding_window, self.reach
        attention = self._stages[0].attention
        # All of a block's tokens see the same rows: a window of context, then the whole block.
        ends = replace(pages(anchors, cache, attention.group), positions=anchors.positions + (size - 1))
        seen = window_slots(ends, window + size, attention.floors(anchors))
        state = AttentionState({attention.group: seen.repeat_interleave(size, 0)})
        # Window-only layers read nothing else of a batch. An anchor below its floor writes to scratch.
        block = replace(
            anchors,
            rows=anchors.rows.repeat_interleave(size),
            positions=(anchors.positions[:, None] + self._offsets).flatten(),
            slots={attention.group: seen[:, window:].clamp(min=0).flatten()},
        )
        tokens = (
            anchors.tokens[:, None].repeat(1, size).masked_fill_(self._is_noise, self._config.dspark_noise_token_id)
        )
        streams = start_streams(self._embedding.embed(tokens.flatten()))
        for stage in self._stages:
            x, streams = stage.before_attention(streams)
            streams = stage.after_attention(stage.attention(x, block, cache, state), streams, block.rows)
        return self._collapse(streams)
