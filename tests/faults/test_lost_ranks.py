"""A worker of two nodes, both on loopback, so that each rank is a program that can be hurt."""

import signal
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

from baton.cluster.ports import reserve_port
from baton.config.load import load_config
from baton.distributed import rendezvous
from baton.distributed.rank_channel import Hello
from baton.errors import ConfigError
from tests.support.families import EXACT
from tests.support.hybrid_checkpoints import SMALLEST, write_hybrid
from tests.support.lab import Lab
from tests.support.served import token_ids, wait_until

PROMPTS, REPLY = [[5, 6, 7], [9, 8]], 100
TP = []
ATTENTION_DP = ["decode.ep=2", "decode.attention_dp=true"]
CASES = [pytest.param(TP, "frozen", 1, marks=pytest.mark.thorough), (ATTENTION_DP, "killed", 0)]


@pytest.fixture
def nodes(tmp_path):
    model = write_hybrid(tmp_path / "model", "qwen3_5_moe", mtp=False, **SMALLEST | {"linear_num_key_heads": 2})
    settings = [*EXACT, "decode.tp=2", "decode.nodes=2", "transfer.timeout_s=3", "model.max_length=512"]
    with reserve_port("127.0.0.1") as free:
        meeting = ["decode.first_node=localhost", f"decode.rank_port={free.getsockname()[1]}"]
        with Lab(model, tmp_path, *settings, *meeting) as lab:
            yield lab


def await_ready(lab, count):
    def is_ready():
        assert all(component.is_alive for component in lab.components), [each.log for each in lab.components]
        with suppress(OSError):
            return [worker["state"] for worker in lab.workers()] == ["ready"] * count

    wait_until(is_ready)


def begin_streams(lab):
    streams = [lab.stream(prompt, max_tokens=REPLY) for prompt in PROMPTS]
    return [(next(stream), stream) for stream in streams]


def finish(streams):
    """Each one's tokens, and how often it moved."""
    chunks = [[first, *rest] for first, rest in streams]
    return [([t for chunk in each for t in token_ids(chunk)], each[-1]["baton"]["migrations"]) for each in chunks]


@pytest.mark.parametrize(("layout", "fault", "victim"), CASES)
def test_a_lost_rank_ends_its_worker_and_sigterm_to_one_drains_all(nodes, layout, fault, victim):
    nodes.start("router")
    ranks = [nodes.start("decode", *layout, f"decode.node={node}") for node in (0, 1)]
    caches = 2 if layout is ATTENTION_DP else 1
    await_ready(nodes, caches)
    streams = begin_streams(nodes)
    with ExitStack() as stack:
        ranks[victim].kill() if fault == "killed" else stack.enter_context(ranks[victim].frozen())
        assert ranks[1 - victim].process.wait(30) == 1
    assert ranks[victim].process.wait(30) != 0
    for rank in reversed(ranks):
        rank.start()
    moved = finish(streams)

    await_ready(nodes, caches)
    if layout is TP:
        stray = nodes.start("decode", "decode.node=1")
        assert stray.process.wait(120) == 1 and "has all its ranks" in stray.log
    streams = begin_streams(nodes)
    ranks[1].process.send_signal(signal.SIGTERM)
    drained = finish(streams)
    assert [rank.process.wait(30) for rank in ranks] == [0, 0]
    assert [(len(tokens), migrations) for tokens, migrations in drained] == [(REPLY, 0)] * 2
    assert [tokens for tokens, _ in moved] == [tokens for tokens, _ in drained]
    assert all(migrations for _, migrations in moved)


def test_nodes_with_different_settings_are_refused(nodes):
    first = nodes.start("decode")
    second = nodes.start("decode", "decode.node=1", "model.state_dtype=bfloat16")
    assert (first.process.wait(120), second.process.wait(30)) == (1, 1)
    assert "error: model.state_dtype is float32 on rank 0, and bfloat16 on rank 1" in first.log
    assert "rank 0 has gone" in second.log


@pytest.mark.parametrize(
    ("setting", "named"), [("transfer.staging_parcels=2", "parcels is 8"), ("decode.tp=2", "layout")]
)
def test_settings_outside_the_role_that_ranks_depend_on_are_compared(setting, named):
    first, second = (
        rendezvous._common_settings(load_config(overrides=["prefill.tp=2", *own]), "prefill") for own in ([], [setting])
    )
    with pytest.raises(ConfigError, match=named):
        rendezvous._await_hellos(SimpleNamespace(receive=lambda _: [Hello(1, second)], host="", port=0), [], 2, first)
