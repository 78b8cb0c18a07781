"""How ranks divide V4.1."""

from baton.distributed.sharding_plan import Experts, ShardingPlan
from baton.models.base import ModelSource
from baton.models.deepseek.dspark import draft_count
from baton.models.deepseek.sharding import stream_rules, unused_tensors
from baton.models.deepseek_v41.config import parse_config
from baton.models.layers.lookup_table import preferred_placement, table_bytes

# The tensors of the first decoder layer that the encoder half loads.
_MAKES_HISTORY = r"engram\.|hc_attn_|attn_norm\.|attn\.compressor\.|attn\.indexer\.(wk|k_norm)\."


def plan(source: ModelSource) -> ShardingPlan:
    config = parse_config(source.config)
    drafts = draft_count(config, source) > 0
    unused = unused_tensors(config, drafts=drafts)
    if source.encoder_only:
        decoder = [rf"layers\.{config.decoder_start}\.(?!{_MAKES_HISTORY}).+", r"(norm|head)\.weight"]
        decoder += [rf"layers\.{layer}\..+" for layer in range(config.decoder_start + 1, config.num_hidden_layers)]
        unused["|".join(decoder)] = "with model.replay_on_generation, a prefill worker runs only the encoder"
    placement = preferred_placement(source, table_bytes(sum(config.engram_num_embeddings), config.engram_head_dim))
    return ShardingPlan(
        stream_rules(
            source, config, Experts("dspark_n_routed_experts", config.dspark_n_routed_experts) if drafts else None
        ),
        unused,
        lambda name: placement != "device" and ".engram.embed." in name,
        splits_tokens=True,
    )
