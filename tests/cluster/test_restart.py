"""Real processes keep a conversation on disk, and others of another layout continue it."""

import pytest

from tests.support.families import EXACT, V41_TINY
from tests.support.hybrid_checkpoints import SMALLEST, write_hybrid
from tests.support.served import serve, token_ids, wait_until
from tests.support.tiered import tokens

SPREAD = ["decode.tp=2", "decode.ep=2", "decode.attention_dp=true"]
CASES = [
    ("hybrid", ["prefill.workers=1"], ["prefill.workers=0", "decode.tp=2"]),
    pytest.param("hybrid", ["prefill.tp=2", "decode.tp=2"], ["prefill.workers=0"], marks=pytest.mark.thorough),
    pytest.param("v4.1", ["prefill.tp=2"], SPREAD, marks=pytest.mark.thorough),
    pytest.param("v4.1", SPREAD, ["decode.tp=2"], marks=pytest.mark.thorough),
]


@pytest.mark.parametrize(("family", "before", "after"), CASES)
def test_a_conversation_outlives_a_restart_with_another_layout(family, before, after, tmp_path):
    model = V41_TINY if family == "v4.1" else write_hybrid(tmp_path / "model", "qwen3_5_moe", **SMALLEST)
    settings = [*EXACT, "model.block_tokens=8", "policy.max_local_prefill_tokens=64", f"cache.disk_path={tmp_path}/kv"]
    talk = []
    with serve(model, *settings, *before) as served:
        for turn, length in enumerate((400, 30)):
            talk += tokens(length, turn)
            talk += token_ids(served.complete(talk, max_tokens=12))
        wait_until(lambda: max(each["tiers"]["disk"]["blocks"] for each in served.workers("decode")) >= len(talk) // 8)
    with serve(model, *settings, *after) as served:
        options = {"max_tokens": 8, "logprobs": 1}
        warm, cold = (served.complete(talk + tokens(20, 9), cache_salt=salt, **options) for salt in (None, "cold"))
        assert served.metric("baton_restored_tokens_total") == warm["baton"]["restored_tokens"]
    print(f"restored {warm['baton']['restored_tokens']} of {len(talk)} tokens")
    assert warm["baton"]["restored_tokens"] >= 0.95 * len(talk) and cold["baton"]["restored_tokens"] == 0
    assert warm["baton"]["route"] == "local" and token_ids(warm) == token_ids(cold)
    chosen, expected = (each["choices"][0]["logprobs"]["token_logprobs"] for each in (warm, cold))
    assert chosen == pytest.approx(expected, abs=1e-4)
