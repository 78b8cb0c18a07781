"""DeepSeek-V4, with its vision tower and its MTP or DSpark drafter if the checkpoint has them."""

import re

from torch import Tensor

from baton.images import Image
from baton.kernels.mhc import STREAMS, enter_sublayer
from baton.models.base import Model, ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek.dspark import DSpark, draft_count
from baton.models.deepseek.images import place_images
from baton.models.deepseek.rotary import RotaryTables, rotary_tables
from baton.models.deepseek_v4.cache_layout import TRAIL, cache_spec
from baton.models.deepseek_v4.config import V4Config, parse_config
from baton.models.deepseek_v4.draft_layer import MtpLayer
from baton.models.deepseek_v4.images import ImageBlocks, visible_windows
from baton.models.deepseek_v4.layer import Layer, head_mhc
from baton.models.layers.head import project_logits
from baton.models.layers.mhc import collapse_streams, start_streams
from baton.models.layers.mtp import DEFAULT_DRAFTS, HiddenTrail, MtpDrafter


def build(source: ModelSource) -> Model:
    config = parse_config(source.config)
    model = V4Model(config, source)
    # Drafts are never images, text in a hashed layer needs no bias, and activations are never rounded to FP4.
    unused = [r"mtp\.\d+\.ffn\.gate\.bias_vl", r".+\.experts\.\d+\.w[123]\.input_scale"]
    unused += [rf"layers\.{layer}\.ffn\.gate\.bias" for layer in range(config.num_hash_layers)]
    if model.drafter is None:
        unused.append(r"mtp\..+")
    if config.vision is None:
        unused += [r"(vision|aligner)\..+", "image_(start|pad|newline|end)", r"layers\.\d+\.ffn\.gate\.bias_vl"]
    pattern = re.compile("|".join(unused))
    source.weights.finish(lambda name: pattern.fullmatch(name) is not None)
    return model


class V4Model(Model):
    def __init__(self, config: V4Config, source: ModelSource) -> None:
        self._config, self.vocab_size, self.max_length = config, config.vocab_size, config.max_position_embeddings
        self._trail = HiddenTrail(TRAIL, (STREAMS, config.hidden_size), source.dtype)
        dspark, mtp = draft_count(config, source) > 0, _has_mtp(config, source)
        self.cache_spec = cache_spec(config, source, dspark=dspark, trail=self._trail.field if mtp else None)

        read, hidden, rotary = source.weights.read, config.hidden_size, rotary_tables(config, source)
        self._image_blocks = config.vision and ImageBlocks(config.vision, source, hidden)
        self._embedding = read("embed.weight", (config.vocab_size, hidden), source.dtype, std=1)
        self._layers = [Layer(config, source, index, rotary) for index in range(config.num_hidden_layers)]
        self._head_mhc = head_mhc(config, source)
        self._head = read("head.weight", (config.vocab_size, hidden), source.dtype, std=hidden**-0.5)
        self._mtp = MtpLayer(config, source, rotary, self._embedding, self._head) if mtp else None
        self.drafter = self._dspark = self._load_dspark(source, rotary) if dspark else None
        if self._mtp:
            self.drafter = MtpDrafter(self._mtp, self._trail, source.speculation.drafts(DEFAULT_DRAFTS))

    def encode_image(self, image: Image) -> Tensor:
        return self._image_blocks(image) if self._image_blocks else super().encode_image(image)

    def forward(self, batch: Batch, cache: CacheTensors) -> Tensor:
        config = self._config
        ids = batch.tokens.clamp(max=self.vocab_size - 1) if config.vision else batch.tokens  # images' ids lie past it
        embeddings = self._embedding.index_select(0, ids)
        in_image, state = place_images(embeddings, batch), visible_windows(config, batch, cache)
        # A layer's output is mixed into the streams when the next one enters them.
        targets, target_states = config.dspark_target_layer_ids if self._dspark else (), []
        streams = start_streams(embeddings)
        for index, layer in enumerate(self._layers):
            x, streams = layer.before_attention(streams)
            if index - 1 in targets:
                target_states.append(streams.values.mean(1))
            streams = layer.after_attention(layer.attention(x, batch, cache, state), streams, in_image, ids)
        hidden, streams = enter_sublayer(streams, self._head_mhc)
        if len(self._layers) - 1 in targets:
            target_states.append(streams.values.mean(1))
        if self._dspark:
            self._dspark.write_context(target_states, batch, cache)
        if self._mtp:
            self._trail.store(streams.values, batch, cache)
            self._mtp.store(embeddings, self._trail.previous(batch, cache), batch, cache)
        return project_logits(hidden.index_select(0, batch.outputs), self._head)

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


def _has_mtp(config: V4Config, source: ModelSource) -> bool:
    declared = config.num_nextn_predict_layers > 0 and not config.dspark_block_size
    return declared and source.speculation.method == "auto" and not source.weights.lacks("mtp.0.attn_norm.weight")
