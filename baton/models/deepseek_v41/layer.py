"""A layer of the backbone, or a draft stage with its smaller mixture of experts."""

from baton.models.base import ModelSource
from baton.models.deepseek.layer import StreamLayer
from baton.models.deepseek.rotary import RotaryTables
from baton.models.deepseek_v41.attention import Attention
from baton.models.deepseek_v41.config import V41Config


class Layer(StreamLayer[Attention]):
    def __init__(self, config: V41Config, source: ModelSource, index: int, rotary: RotaryTables) -> None:
        drafts = config.is_draft_stage(index)
        super().__init__(
            config,
            source,
            index,
            Attention(config, source, index, rotary),
            experts=config.dspark_n_routed_experts if drafts else config.n_routed_experts,
            top_k=config.dspark_num_experts_per_tok if drafts else config.num_experts_per_tok,
        )
