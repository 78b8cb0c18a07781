"""Workers of two ranks, which share the GPU, give a request the same bits however it is served."""

import asyncio

import pytest

from baton.bench.acceptance.same_replies import ask_in_every_way
from baton.bench.server import Server
from tests.support.served import serve

LAYOUTS = {
    "by heads": [],
    "by tokens": ["prefill.attention_cp=true", "decode.attention_dp=true"],
}
SETTINGS = [f"{role}.{key}" for role in ("prefill", "decode") for key in ("tp=2", "ep=2", "step_tokens=256")]
SETTINGS += ["policy.type=threshold", "policy.max_local_prefill_tokens=100"]


def replies(folder, *settings):
    async def ask(url):
        async with Server(url, 600) as server:
            return await ask_in_every_way(server, await server.first_model(), 700, reply_tokens=12)

    with serve(folder, *SETTINGS, *settings) as served:
        return asyncio.run(ask(served.url))


def bits(reply):
    return reply.token_ids, reply.logprobs


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_batches_hits_routes_and_drafts_change_no_bit(layout, reference_data):
    mini = reference_data / "golden" / "deepseek-v4.1-mini"
    pairs = replies(mini, *LAYOUTS[layout])
    assert [pair.way for pair in pairs if bits(pair.alone) != bits(pair.other)] == []
    assert {(pair.alone.route, pair.other.route) for pair in pairs} >= {("remote", "local"), ("remote", "remote")}
    plain = replies(mini, *LAYOUTS[layout], "speculation.method=none", "prefill.workers=0")
    assert [bits(pair.alone) for pair in plain] == [bits(pair.alone) for pair in pairs]
