"""Drafting with the hybrids' MTP layer, and rolling their state back."""

import random

import pytest
import torch

from baton.config.schema import SpeculationConfig
from tests.support.direct import DirectRunner
from tests.support.hybrid_checkpoints import SMALLEST, write_hybrid
from tests.support.hybrid_models import DraftOracle, load, prompt

BLOCK = 8


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return DraftOracle(write_hybrid(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe"))


def start(oracle, device, sequences=4, **speculation):
    model = load(oracle.folder, device, SpeculationConfig(**speculation), block_tokens=BLOCK)
    return DirectRunner(model, device, sequences, max_length=128)


def assert_drafts(runner, oracle, texts):
    """`texts` maps sequences to their tokens, which go on past what the runner has accepted."""
    tokens, logits, _ = runner.draft({seq: text[runner.lengths[seq]] for seq, text in texts.items()})
    depths = runner.model.drafter.tokens
    expected = torch.stack(
        [oracle.draft_logits(text[: runner.lengths[seq] + 1], depths) for seq, text in texts.items()]
    )
    assert_close(logits, expected)
    assert tokens.tolist() == expected.argmax(2).tolist()


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_draft_logits_match_at_every_depth(tmp_path, device, model_type):
    oracle = DraftOracle(write_hybrid(tmp_path, model_type))
    runner, texts = start(oracle, device, draft_tokens=4), dict(enumerate(map(prompt, (2, 7, 17, 31))))
    runner.step({3: texts[3][:11]})
    runner.step({seq: text[runner.lengths[seq] : -1] for seq, text in texts.items()})
    assert_drafts(runner, oracle, texts)


@pytest.mark.parametrize(
    "speculation", [{"draft_tokens": 3}, {"method": "ngram", "draft_tokens": 7}], ids=["mtp", "ngram"]
)
def test_any_pattern_of_rejections_changes_nothing(oracle, device, speculation):
    """Every offset in a block, number of drafts and number accepted, followed by each kind of step."""
    most, draw = speculation["draft_tokens"], random.Random(0)
    rounds = [(drafts, accepted) for drafts in range(most + 1) for accepted in range(drafts + 1)]
    cases = [(BLOCK + offset, *outcome) for offset in range(BLOCK) for outcome in rounds]
    runner, text = start(oracle, device, len(cases), **speculation), prompt(80)
    expected = oracle.logits(text)

    def advance(outcomes, speculative):
        """An outcome is (tokens from the text, wrong ones after them)."""
        before = list(runner.lengths)
        chunks = [
            text[n : n + good] + draw.choices(range(512), k=bad)
            for n, (good, bad) in zip(before, outcomes, strict=True)
        ]
        parts = runner.step(dict(enumerate(chunks)), speculative).split(list(map(len, chunks)))
        runner.lengths = [n + good for n, (good, _) in zip(before, outcomes, strict=True)]
        kept = [part[:good] for part, (good, _) in zip(parts, outcomes, strict=True)]
        assert_close(
            torch.cat(kept), torch.cat([expected[n:stop] for n, stop in zip(before, runner.lengths, strict=True)])
        )

    advance([(length, 0) for length, _, _ in cases], False)
    advance([(1 + accepted, drafts - accepted) for _, drafts, accepted in cases], True)
    for next_kind in ("speculative", "decode", "speculative", "prefill", "mixed", "mixed", "speculative"):
        if next_kind == "speculative":
            advance(
                [(1 + accepted, drafts - accepted) for drafts, accepted in draw.choices(rounds, k=len(cases))], True
            )
        elif next_kind == "mixed":
            streams = set(draw.sample(range(len(cases)), len(cases) // 2))
            outcomes = [(1 + accepted, drafts - accepted) for drafts, accepted in draw.choices(rounds, k=len(cases))]
            advance([each if seq in streams else (sum(each), 0) for seq, each in enumerate(outcomes)], streams)
        else:
            advance([(1 if next_kind == "decode" else draw.randint(1, 10), 0) for _ in cases], False)
        if runner.model.drafter:
            assert_drafts(runner, oracle, dict.fromkeys(draw.sample(range(len(cases)), 3), text))


def test_a_full_block_with_pending_drafts_is_shared_and_never_written(oracle, device):
    runner, first = start(oracle, device), prompt(30)
    runner.step({0: first[:14]})
    runner.step({0: first[14:18]}, speculative=True)
    for table in runner.tables.values():
        table[2:4, :2] = table[1, :2]
    runner.lengths[1:3] = runner.held[1:3] = [2 * BLOCK] * 2

    def shared_bytes():
        blocks = [(field, runner.tables[group.name][1, :2]) for group in runner.spec.groups for field in group.fields]
        return torch.cat([runner.cache[field.name][ids].view(torch.uint8).flatten() for field, ids in blocks])

    before, texts = shared_bytes(), {1: first[:16] + prompt(11), 2: first[:16] + prompt(4)}
    assert_drafts(runner, oracle, texts)
    assert_close(runner.step({1: texts[1][16:]}), oracle.logits(texts[1])[16:])
    assert_close(runner.step({2: texts[2][16:]}, speculative=True), oracle.logits(texts[2])[16:])
    assert torch.equal(shared_bytes(), before)


def test_triton_path_drafts_and_rolls_back(tmp_path, device, triton_path):
    oracle, text = DraftOracle(write_hybrid(tmp_path, "qwen3_5_moe", **SMALLEST)), prompt(12)
    runner, expected = start(oracle, device, draft_tokens=2), oracle.logits(text)
    assert_close(runner.step({0: text[:6]}), expected[:6])
    assert_close(runner.step({0: [*text[6:8], 0]}, speculative=True)[:2], expected[6:8])
    runner.lengths[0] = 8
    assert_drafts(runner, oracle, {0: text})
    assert_close(runner.step({0: text[8:9]}), expected[8:9])


def test_more_drafts_than_declared_are_refused(oracle, device):
    with pytest.raises(ValueError, match="room for 3 drafts, not 4"):
        start(oracle, device).step({0: prompt(5)}, speculative=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_captured_round_follows_later_batches(oracle, device, dtype):
    """Captured on padding, then replayed on ragged sequences that continue from accepted drafts."""
    model = load(oracle.folder, device, SpeculationConfig(), block_tokens=BLOCK, dtype=dtype)
    eager, graphed, text = DirectRunner(model, device), DirectRunner(model, device), prompt(40)
    for runner in (eager, graphed):
        runner.step({0: text[:6], 1: text[:21]})
        runner.step({0: text[6:10], 1: text[21:25]}, speculative=True)
        runner.lengths[:2] = 9, 22

    def run(anchors, batch):
        drafts, _ = model.drafter.draft(anchors, graphed.cache, lambda logits, _: logits.argmax(1).int())
        return drafts, model.forward(batch, graphed.cache)

    anchors = graphed.batch({0: (9, text[9:10]), 1: (22, text[22:23])})
    batch = graphed.batch({0: (9, text[9:11]), 1: (22, text[22:26])}, drafting={0, 1})
    inputs = [tensor for each in (anchors, batch) for tensor in (each.rows, each.positions, *each.slots.values())]
    saved = [tensor.clone() for tensor in inputs]
    for tensor in inputs:
        tensor.zero_()
    graph = torch.cuda.CUDAGraph()
    with torch.inference_mode():
        run(anchors, batch)
        with torch.cuda.graph(graph):
            drafts, logits = run(anchors, batch)
    for tensor, values in zip(inputs, saved, strict=True):
        tensor.copy_(values)
    graph.replay()
    assert torch.equal(drafts, eager.draft({0: text[9], 1: text[22]})[0])
    assert torch.equal(logits, eager.step({0: text[9:11], 1: text[22:26]}, speculative=True))
