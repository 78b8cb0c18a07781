"""Families that have no goldens, with their draft layers, through real processes by both routes."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.deepseek_checkpoints import write_v32
from tests.support.families import EXACT
from tests.support.hybrid_checkpoints import write_hybrid
from tests.support.hybrid_models import prompt
from tests.support.questions import WHOLE_DISTRIBUTION, distributions
from tests.support.served import serve, token_ids

WRITERS = {
    "deepseek-v3.2": lambda folder: write_v32(folder, quantised=False),
    "qwen3.5-moe": lambda folder: write_hybrid(folder, "qwen3_5_moe_text"),
}
SETTINGS = ["model.block_tokens=16", "model.max_length=512", "router.max_top_logprobs=512", "prefill.step_tokens=50"]
REPLY = WHOLE_DISTRIBUTION["max_tokens"]


@pytest.mark.parametrize("family", WRITERS)
@torch.no_grad()
def test_served_log_probabilities_match(family, tmp_path):
    folder, tokens = WRITERS[family](tmp_path), prompt(123)
    with serve(folder, *EXACT, *SETTINGS, "policy.max_local_prefill_tokens=32", "speculation.shorten=false") as served:
        completions = [served.complete(tokens, **WHOLE_DISTRIBUTION) for _ in range(2)]
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for route, completion in zip(("remote", "local"), completions, strict=True):
        text = torch.tensor([tokens + token_ids(completion)[:-1]])
        expected = reference(text, use_cache=False).logits[0, -REPLY:].log_softmax(-1)
        assert completion["baton"]["route"] == route and completion["baton"]["acceptance_length"]
        torch.testing.assert_close(distributions(completion), expected, atol=1e-4, rtol=0)
