"""How ranks divide what V4 and V4.1 share."""

import re
from collections.abc import Callable

from baton.distributed.sharding_plan import Experts, Heads, Inner, Rule, Tokens, swiglu_rules
from baton.kernels.gemm.block_scales import SCALE_BLOCK
from baton.kernels.moe.fp4.weights import STEP
from baton.models.deepseek.config import StreamConfig


def stream_rules(config: StreamConfig, draft_experts: Experts | None = None) -> list[Rule]:
    """`draft_experts` are those of the draft stages, if their number is not the backbone's."""
    groups, heads = Heads.of("o_groups", config.o_groups), Heads.of("num_attention_heads", config.num_attention_heads)
    inner = "moe_intermediate_size", config.moe_intermediate_size, SCALE_BLOCK
    routed, experts = Inner(*inner, routed=True), Experts("n_routed_experts", config.n_routed_experts)
    return [
        *swiglu_rules(r"layers\.\d+\.ffn\.experts\.\d+", routed, experts, STEP.value),
        *swiglu_rules(r"mtp\.\d+\.ffn\.experts\.\d+", routed, draft_experts or experts, STEP.value),
        Rule(r".+\.attn\.wo_a\..+", (groups,)),
        Rule(r".+\.attn\.wo_b\..+", (None, groups)),
        Rule(r".+\.attn\.(wq_b\..+|attn_sink)", (heads,)),
        *swiglu_rules(r".+\.shared_experts", Inner(*inner)),
        Rule(r"(embed|head)\.weight", (Tokens(config.vocab_size),)),
    ]


def unused_tensors(config: StreamConfig, others: list[str], *, drafts: bool) -> Callable[[str], bool]:
    """`others` are a generation's own patterns."""
    # Drafts are never images, and activations are never rounded to FP4.
    unused = [r"mtp\.\d+\.ffn\.gate\.bias_vl", r".+\.experts\.\d+\.w[123]\.input_scale", *others]
    if not drafts:
        unused.append(r"mtp\..+")
    if config.vision is None:
        unused += [r"(vision|aligner)\..+", "image_(start|pad|newline|end)", r"layers\.\d+\.ffn\.gate\.bias_vl"]
    pattern = re.compile("|".join(unused))
    return lambda name: pattern.fullmatch(name) is not None
