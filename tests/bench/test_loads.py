"""What `baton bench` sends: chats, a fixed concurrency, agents, and token ids that fit the server's vocabulary."""

import asyncio
import itertools
import json
from pathlib import Path

import pytest
from aiohttp import web
from msgspec.structs import replace

from baton.bench.prompts import Prompts
from baton.bench.synthetic import AGENTS, converse
from baton.bench.workload import Request
from tests.bench.scripted import answer, event, replay, stream

CASES = Path(__file__).parents[1] / "data" / "cases"
FEW_AGENTS = replace(AGENTS, count=3, turns=3, system_tokens=32, opening_tokens=9, follow_up_tokens=9, reply_tokens=4)


@pytest.mark.parametrize(
    "case", [*map(json.loads, (CASES / "traces.jsonl").read_text().splitlines())], ids=lambda case: case["name"]
)
def test_trace_cases(server, bench, case):
    result = bench(server.url, str(CASES / case["trace"]), *case.get("flags", []))
    (run,), sent = result.runs, server.bodies[1:]
    assert run.summary.completed == len(sent) >= case["expect"].get("requests_at_least", 1)
    if expected := case["expect"].get("requests"):
        times = [round(record.arrival_s, 6) for record in run.records]
        assert [[at, len(body["prompt"]), body["max_tokens"]] for at, body in zip(times, sent, strict=True)] == expected
    else:
        assert "boil an egg" in sent[0]["prompt"]


def test_a_fixed_concurrency_is_held_whatever_the_times(server, bench):
    under_way, seen = [], []
    full = asyncio.Barrier(3)

    async def in_threes(request, body):
        under_way.append(body)
        seen.append(len(under_way))
        if len(server.bodies) > 1:  # past the trial
            await full.wait()
        under_way.remove(body)
        return await answer(request, body)

    server.reply = in_threes
    (run,) = bench(server.url, "--concurrency=3", "--timeout-s=20", trace=[(n * 1e7, n) for n in range(1, 13)]).runs
    assert (run.summary.completed, max(seen), run.rate, run.title) == (12, 3, None, "scripted at concurrency 3")


def test_a_concurrency_that_cannot_apply_is_reported(server, bench):
    assert "not both" in bench(server.url, "--concurrency=2", "--rate=1").output
    result = bench(server.url, "--agents", "--conversations=2", "--turns=2", "--concurrency=3", "--concurrency=1")
    assert "--concurrency 3 cannot be reached: this load has at most 2 at once" in result.output
    assert [(run.concurrency, run.summary.completed) for run in result.runs] == [(3, 4), (1, 4)]


def test_a_dead_server_ends_a_closed_loop(server, monkeypatch):
    monkeypatch.setattr("baton.bench.replay.GIVE_UP_S", 0.1)
    server.stop()
    ended = replay(server, [Request(0, 8, 1, (n,)) for n in range(100)], concurrency=2)
    assert "unreachable" in ended.cut_short
    assert ended.sent < 100


@pytest.mark.parametrize("concurrency", [None, 8])
def test_an_agents_turn_waits_for_the_last_reply(server, concurrency):
    async def slowly(request, body):
        await asyncio.sleep(0.05)
        return await answer(request, body)

    server.reply = slowly
    turns = converse(replace(FEW_AGENTS, count=1, pause_s=0.001)).scaled(0.5).requests
    records = replay(server, turns, concurrency=concurrency).recording.records
    assert [record.prompt_tokens for record in records] == [turn.prompt_tokens for turn in turns]
    for earlier, later in itertools.pairwise(records):
        assert later.arrival_s >= earlier.arrival_s + earlier.end_to_end_s


@pytest.mark.parametrize("scale", [1, 0.25, 3])
def test_an_agents_chat_grows_by_a_reply_and_a_message(scale):
    workload = converse(FEW_AGENTS).scaled(scale)
    spell = Prompts(workload.block_tokens).messages
    assert len({spell(request)[0]["content"] for request in workload.requests}) == 1
    for chain in workload.chains():
        for earlier, later in itertools.pairwise(map(spell, chain)):
            assert later[: len(earlier)] == earlier
        assert [each["role"] for each in spell(chain[-1])] == ["system", *["user", "assistant"] * 2, "user"]


def test_a_chat_ends_with_the_user_wherever_it_is_cut():
    workload = converse(FEW_AGENTS)
    for length in range(1, workload.requests[-1].prompt_tokens + 1):
        messages = Prompts(16).messages(workload.clipped(length).requests[-1])
        roles = [each["role"] for each in messages if each["role"] != "system"]
        assert roles == ["user", "assistant"] * (len(roles) // 2) + ["user"]
        assert sum(len(each["content"].split()) for each in messages) == length


def test_a_chats_opening_chunk_is_not_its_first_token(server):
    def delta(finish_reason=None, **fields):
        return event({"choices": [{"delta": fields, "finish_reason": finish_reason}]})

    async def reply(request, body):
        assert request.path == "/v1/chat/completions"
        response = await stream(request, delta(role="assistant", content=""))
        await asyncio.sleep(0.1)
        usage = event({"usage": {"completion_tokens": 2}})
        await response.write(delta(reasoning_content="Hm") + delta(content="Yes") + delta("length") + usage)
        return response

    server.reply = reply
    recording = replay(server, [Request(0, 8, 2, (0,))], form="chat").recording
    assert recording.records[0].first_token_s >= 0.1
    assert len(recording.gaps_s) == 1


@pytest.mark.parametrize(("vocabulary", "found"), [(50_000, 32_000), (27_999, 16_000), (256, 250)])
def test_token_ids_fit_the_servers_vocabulary(server, bench, vocabulary, found):
    async def check_ids(request, body):
        if max(body["prompt"]) >= vocabulary:
            return web.json_response({"error": {"message": "a token id is out of vocabulary"}}, status=400)
        return await answer(request, body)

    server.reply = check_ids
    (run,) = bench(server.url, "--conversations=1", "--turns=1").runs
    assert (run.summary.completed, run.settings["vocabulary"]) == (1, str(found))
