"""How ranks divide what V4 and V4.1 share."""

from baton.distributed.sharding_plan import Experts, Heads, Rule, Tokens, swiglu_rules
from baton.kernels.moe.fp4.weights import STEP
from baton.models.base import ModelSource
from baton.models.deepseek.config import StreamConfig
from baton.models.layers.feed_forward import inner_width
from baton.models.layers.mtp import DRAFTER_IS_OFF


def stream_rules(source: ModelSource, config: StreamConfig, draft_experts: Experts | None = None) -> list[Rule]:
    """`draft_experts` are those of the draft stages, if their number is not the backbone's."""
    groups, heads = Heads.of("o_groups", config.o_groups), Heads.of("num_attention_heads", config.num_attention_heads)
    inner = source, "moe_intermediate_size", config.moe_intermediate_size
    routed, experts = inner_width(*inner, routed=True), Experts("n_routed_experts", config.n_routed_experts)
    return [
        *swiglu_rules(r"layers\.\d+\.ffn\.experts\.\d+", routed, experts, STEP.value),
        *swiglu_rules(r"mtp\.\d+\.ffn\.experts\.\d+", routed, draft_experts or experts, STEP.value),
        Rule(r".+\.attn\.wo_a\..+", (groups,)),
        Rule(r".+\.attn\.wo_b\..+", (None, groups)),
        Rule(r".+\.attn\.(wq_b\..+|attn_sink)", (heads,)),
        *swiglu_rules(r".+\.shared_experts", inner_width(*inner)),
        Rule(r"(embed|head)\.weight", (Tokens(config.vocab_size),)),
    ]


def unused_tensors(config: StreamConfig, *, drafts: bool) -> dict[str, str]:
    unused = {} if drafts else {r"mtp\..+": DRAFTER_IS_OFF}
    unused[r"mtp\.\d+\.ffn\.gate\.bias_vl"] = "it routes image tokens, and drafts are text"
    unused[r".+\.experts\.\d+\.w[123]\.input_scale"] = "activations are never rounded to FP4"
    if config.vision is None:
        for_images = r"(vision|aligner)\..+|image_(start|pad|newline|end)|layers\.\d+\.ffn\.gate\.bias_vl"
        unused[for_images] = "it is for images, and config.json describes no vision tower"
    return unused
