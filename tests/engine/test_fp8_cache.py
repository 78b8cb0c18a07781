"""`model.attention_rows: fp8` under ordinary attention."""

import random

import pytest

from baton.config.load import load_config
from baton.models.registry import load_model
from baton.sampling import Sampling
from tests.support.direct import DirectRunner
from tests.support.families import FAMILIES
from tests.support.in_process import SMALL, InProcessCluster, reply

PROMPT = random.Random(0).choices(range(3, 500), k=45)


def load(folder, *settings):
    config = load_config(overrides=[f"model.name={folder}", "model.dtype=float32", *SMALL, *settings])
    return load_model(config.model, config.speculation), config


@pytest.fixture(scope="module", params=["llama", "gpt-oss", "qwen3.5-moe"])
def folder(request, tmp_path_factory):
    return FAMILIES[request.param][0](tmp_path_factory.mktemp("model"))


def test_keys_and_values_take_a_byte_each_and_move_the_logits_a_little(folder, device):
    exact, rounded = (
        DirectRunner(load(folder, f"model.attention_rows={rows}")[0].model, device) for rows in ("auto", "fp8")
    )
    expected, actual = (runner.step({0: PROMPT}) for runner in (exact, rounded))
    assert 1e-3 < ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.1
    fields = [
        field.name for group in exact.spec.groups for field in group.fields if field.name.startswith(("keys", "values"))
    ]
    assert {exact.cache[name].nbytes / rounded.cache[name].nbytes for name in fields} == {4}


def test_both_routes_give_the_same_reply_cold_and_warm(folder):
    replies = []
    for route in ("local", "remote"):
        loaded, config = load(
            folder, "model.attention_rows=fp8", "model.block_tokens=16", f"policy.type=always_{route}"
        )
        with InProcessCluster(loaded, config) as cluster:
            cold, warm = (cluster.generate([PROMPT], Sampling(max_tokens=12, temperature=0))[0] for _ in range(2))
        assert (cold.served.route, cold.cached_tokens, warm.cached_tokens > 0) == (route, 0, True)
        replies += [reply(cold), reply(warm)]
    assert len(replies[0]) == 12
    assert replies == replies[:1] * 4
