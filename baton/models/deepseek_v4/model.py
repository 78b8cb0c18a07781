"""DeepSeek-V4, with its vision tower and its MTP or DSpark drafter if the checkpoint has them."""

from torch import Tensor

from baton.images import Image
from baton.kernels.mhc import enter_sublayer
from baton.kernels.mhc.reference import STREAMS
from baton.models.base import Model, ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek.dspark import DSpark, draft_count
from baton.models.deepseek.images import place_images
from baton.models.deepseek.rotary import RotaryTables, rotary_tables
from baton.models.deepseek_v4.cache_layout import LAST_HIDDEN, cache_spec
from baton.models.deepseek_v4.config import INDEXED_RATIO, V4Config, parse_config
from baton.models.deepseek_v4.draft_layer import MtpLayer, loads_mtp
from baton.models.deepseek_v4.images import ImageBlocks, visible_windows
from baton.models.deepseek_v4.layer import Layer, head_mhc
from baton.models.layers.mhc import collapse_streams, start_streams
from baton.models.layers.mtp import DEFAULT_DRAFTS, LastHiddenStates, MtpDrafter
from baton.models.layers.token_split import TokenSplit
from baton.models.layers.vocabulary import Vocabulary


def honoured_settings(source: ModelSource) -> set[str]:
    has_indexer = INDEXED_RATIO in parse_config(source.config).compress_ratios
    return {"attention_rows", "index_rows"} if has_indexer else {"attention_rows"}


def build(source: ModelSource) -> Model:
    return V4Model(parse_config(source.config, source.weights.names()), source)


class V4Model(Model):
    def __init__(self, config: V4Config, source: ModelSource) -> None:
        self._config, self.vocab_size, self.max_length = config, config.vocab_size, config.max_position_embeddings
        self._last_hidden = LastHiddenStates(LAST_HIDDEN, (STREAMS, config.hidden_size), source.dtype)
        dspark, mtp = draft_count(config, source) > 0, loads_mtp(config, source)
        self.cache_spec = cache_spec(
            config, source, dspark=dspark, last_hidden=self._last_hidden.field if mtp else None
        )

        hidden, rotary = config.hidden_size, rotary_tables(config, source)
        self._image_blocks = config.vision and ImageBlocks(config.vision, source, hidden)
        self.smallest_image = config.vision.blank_image(length=9) if config.vision else None
        self._embedding = Vocabulary(source, "embed", config.vocab_size, hidden, std=1)
        self._layers = [Layer(config, source, index, rotary) for index in range(config.num_hidden_layers)]
        self._head_mhc = head_mhc(config, source)
        self._head = Vocabulary(source, "head", config.vocab_size, hidden)
        self._mtp = MtpLayer(config, source, rotary, self._embedding, self._head) if mtp else None
        self.drafter = self._dspark = self._load_dspark(source, rotary) if dspark else None
        if self._mtp:
            self.drafter = MtpDrafter(self._mtp, self._last_hidden, source.speculation.drafts(DEFAULT_DRAFTS))

    def encode_image(self, image: Image) -> Tensor:
        return self._image_blocks(image) if self._image_blocks else super().encode_image(image)

    def forward(self, batch: Batch, cache: CacheTensors) -> Tensor:
        config = self._config
        # Image positions have ids past the vocabulary.
        ids = batch.tokens.clamp(max=self.vocab_size - 1) if config.vision else batch.tokens
        embeddings = self._embedding.embed(ids)
        in_image, state = place_images(embeddings, batch), visible_windows(config, batch, cache)
        # A layer's output is mixed into the streams when the next one enters them.
        targets, target_states = config.dspark_target_layer_ids if self._dspark else (), []
        streams = start_streams(embeddings)
        for index, layer in enumerate(self._layers):
            x, streams = layer.before_attention(streams)
            if index - 1 in targets:
                target_states.append(streams.values.mean(1))
            streams = layer.after_attention(layer.attention(x, batch, cache, state), streams, batch.rows, in_image, ids)
        hidden, streams = enter_sublayer(streams, self._head_mhc)
        if len(self._layers) - 1 in targets:
            target_states.append(streams.values.mean(1))
        if self._dspark:
            self._dspark.write_context(target_states, TokenSplit(batch), cache)
        if self._mtp:
            self._last_hidden.store(streams.values, batch, cache)
            self._mtp.store(embeddings, self._last_hidden.previous(batch, cache), batch, cache)
        return self._head.logits(hidden.values.index_select(0, batch.outputs))

    def _load_dspark(self, source: ModelSource, rotary: RotaryTables) -> DSpark:
        config = self._config
        stages = [Layer(config, source, stage, rotary) for stage in config.draft_stages]
        gates = head_mhc(config, source, f"{config.layer_name(config.draft_stages[-1])}.")
        return DSpark(
            config,
            source,
            stages,
            lambda streams: collapse_streams(enter_sublayer(streams, gates)[1]),
            self._embedding,
            self._head,
            ("markov_w1", "markov_w2"),
        )
