"""One step may hold streams with drafts, plain decodes and prompt chunks."""

import random

import pytest
import torch

from baton.config.load import load_config
from baton.models.registry import load_model
from tests.support.direct import DirectRunner
from tests.support.families import EXACT, FAMILIES


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"qwen2", "qwen3", "deepseek-v4.1-replay"}))
def test_rejected_drafts_beside_prompt_chunks_leave_no_trace(family, tmp_path, device):
    write, settings = FAMILIES[family]
    config = load_config(overrides=[f"model.name={write(tmp_path)}", *settings, *EXACT])
    model = load_model(config.model, config.speculation).model
    texts = [random.Random(seed).choices(range(200), k=24) for seed in range(4)]
    expected = DirectRunner(model, device, max_length=32).step(dict(enumerate(texts))).unflatten(0, (4, -1))
    runner = DirectRunner(model, device, max_length=32)

    def advance(counts, wrong=(0, 0, 0, 0), streams=()):
        """Each sequence brings `counts` tokens of its text, and then `wrong` drafts that are rejected."""
        spans = [slice(length, length + count) for length, count in zip(runner.lengths, counts, strict=True)]
        chunks = [text[span] + [201] * extra for text, span, extra in zip(texts, spans, wrong, strict=True)]
        parts = runner.step(dict(enumerate(chunks)), streams).split(list(map(len, chunks)))
        for part, logits, span, count in zip(parts, expected, spans, counts, strict=True):
            torch.testing.assert_close(part[:count], logits[span], atol=2e-4, rtol=0)
        runner.lengths = [span.stop for span in spans]

    advance([14, 7, 5, 3])
    advance([2, 1, 1, 4], wrong=[2, 3, 0, 0], streams={0, 1})
    advance([1, 3, 2, 11], wrong=[3, 0, 1, 0], streams={0, 2})
    advance([3, 1, 1, 1])
