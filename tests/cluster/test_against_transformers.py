"""Families that have no goldens, through real processes: cold by the remote route, then warm by the local one."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.deepseek_checkpoints import write_glm5, write_v32
from tests.support.dense_checkpoints import write_dense
from tests.support.families import EXACT
from tests.support.glm5_next_checkpoints import write_glm5_next
from tests.support.hybrid_checkpoints import write_hybrid
from tests.support.hybrid_models import prompt
from tests.support.questions import WHOLE_DISTRIBUTION, distributions
from tests.support.served import serve, token_ids

WRITERS = {
    "deepseek-v3.2": lambda folder: write_v32(folder, quantised=False),
    "qwen3.5-moe": lambda folder: write_hybrid(folder, "qwen3_5_moe_text"),
    "qwen3-moe": lambda folder: write_dense(folder, "qwen3_moe"),
    "gpt-oss": lambda folder: write_dense(folder, "gpt_oss"),
    "glm-5": lambda folder: write_glm5(folder, quantised=False),
    "glm-5-next": lambda folder: write_glm5_next(folder, quantised=False),
}
SETTINGS = ["model.block_tokens=16", "model.max_length=512", "router.max_top_logprobs=512", "prefill.step_tokens=50"]
REPLY = WHOLE_DISTRIBUTION["max_tokens"]


@pytest.mark.thorough_except("deepseek-v3.2", "qwen3.5-moe", "gpt-oss", "glm-5-next")
@pytest.mark.parametrize("family", WRITERS)
@torch.no_grad()
def test_served_log_probabilities_match(family, tmp_path):
    folder, tokens = WRITERS[family](tmp_path), prompt(123)
    with serve(folder, *EXACT, *SETTINGS, "policy.max_local_prefill_tokens=32", "speculation.shorten=false") as served:
        completions = [served.complete(tokens, **WHOLE_DISTRIBUTION) for _ in range(2)]
    kind = AutoModelForImageTextToText if family == "glm-5-next" else AutoModelForCausalLM
    reference = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for route, completion in zip(("remote", "local"), completions, strict=True):
        text = torch.tensor([tokens + token_ids(completion)[:-1]])
        expected = reference(text, use_cache=False).logits[0, -REPLY:].log_softmax(-1)
        assert completion["baton"]["route"] == route
        assert bool(completion["baton"].get("acceptance_length")) == (family not in ("qwen3-moe", "gpt-oss"))
        assert bool(completion["usage"]["prompt_tokens_details"]["cached_tokens"]) == (route == "local")
        assert token_ids(completion) == expected.argmax(1).tolist()
        torch.testing.assert_close(distributions(completion), expected, atol=1e-4, rtol=0)
