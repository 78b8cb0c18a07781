"""The layers that every token runs. All history is a function of their states."""

from torch import Tensor

from baton.kernels.mhc import Streams
from baton.models.base import ModelSource
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek.attention import AttentionState
from baton.models.deepseek.images import place_images
from baton.models.deepseek.rotary import RotaryTables
from baton.models.deepseek_v41.config import V41Config
from baton.models.deepseek_v41.engram import Engram, EngramAddresses
from baton.models.deepseek_v41.layer import Layer
from baton.models.layers.lookup_table import choose_placement, table_bytes
from baton.models.layers.mhc import start_streams
from baton.models.layers.token_split import TokenSplit
from baton.models.layers.vocabulary import Vocabulary


class Encoder:
    def __init__(self, config: V41Config, source: ModelSource, rotary: RotaryTables) -> None:
        self._addresses = EngramAddresses(config, source)
        self.placement = choose_placement(
            source, table_bytes(sum(config.engram_num_embeddings), config.engram_head_dim)
        )
        self.embedding = Vocabulary(source, "embed", config.vocab_size, config.hidden_size, std=1)
        self._engrams: dict[int, Engram] = {}
        self._layers: list[Layer] = []
        for index in range(config.decoder_start + 1):
            if index in config.engram_layer_ids:
                self._engrams[index] = Engram(config, source, index, self.placement)
            if index < config.decoder_start:
                self._layers.append(Layer(config, source, index, rotary))

    def __call__(self, split: TokenSplit, cache: CacheTensors) -> tuple[Streams, Tensor | None]:
        """The first decoder layer's input for this rank's tokens, and which of the whole batch's lie in images."""
        embeddings = self.embedding.embed(split.whole.tokens)
        whole_in_image = place_images(embeddings, split.whole)
        addresses = self._addresses(split, cache, whole_in_image)
        rows = {index: engram.look_up(addresses[index], embeddings.dtype) for index, engram in self._engrams.items()}
        batch, in_image = split.own, split.take_any(whole_in_image)

        def remember(streams: Streams, index: int) -> Streams:
            return self._engrams[index](streams, rows.pop(index), in_image) if index in self._engrams else streams

        streams, state = start_streams(split.take(embeddings)), AttentionState(split=split)
        for index, layer in enumerate(self._layers):
            x, streams = layer.before_attention(remember(streams, index))
            layer.attention.write_history(x.values, split, cache)
            streams = layer.after_attention(layer.attention(x, batch, cache, state), streams, batch.rows, in_image)
        return remember(streams, len(self._layers)), whole_in_image
