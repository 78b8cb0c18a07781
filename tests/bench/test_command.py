"""`baton bench` as a process, against a scripted server and a real cluster."""

import asyncio
import json
import signal

import pytest
from aiohttp import web

from baton.bench.workload import Request
from tests.bench.scripted import answer, event, replay, stream, token
from tests.support.dense_checkpoints import write_dense
from tests.support.families import V41_TINY
from tests.support.served import serve, wait_until


def test_a_plain_server_with_text_at_two_rates(server, bench):
    options = ["--text", "--rate=50", "--rate=100", '--extra-body={"ignore_eos": null, "seed": 1}']
    result = bench(f"{server.url}/v1/", *options, trace=[(0, 3), (60_000, 1)])
    assert result.status == 0, result.output
    assert "Goodput" in result.output
    assert "sent 0 of 2" in result.output
    assert [(run.label, round(run.rate), run.simulated) for run in result.runs] == [
        ("scripted", rate, False) for rate in (50, 100)
    ]
    for run in result.runs:
        assert [(it.output_tokens, it.p99_gap_s is None) for it in run.records] == [(3, False), (1, True)]
        assert (run.summary.routes, run.summary.hit_rate, run.summary.transferred_bytes) == ({}, None, None)
    bodies = server.bodies[1:]
    assert len({body["prompt"] for body in bodies}) == 4
    assert all(len(body["prompt"].split()) == 9 and body["seed"] == 1 and "ignore_eos" not in body for body in bodies)
    assert server.headers[-1]["Authorization"] == "Bearer sesame"


def test_the_loop_is_open_and_keeps_to_its_times(server):
    everyone = asyncio.Barrier(150)  # more than an HTTP client's usual pool

    async def when_all_have_come(request, body):
        await everyone.wait()
        return await answer(request, body)

    server.reply = when_all_have_come
    records = replay(server, [Request(n / 298, 8, 1, (n,)) for n in range(150)], timeout_s=20).recording.records
    assert [record.outcome for record in records] == ["completed"] * 150
    assert min(record.arrival_s + record.first_token_s for record in records) >= 0.499


def test_every_kind_of_failure_is_counted(server):
    async def reply(request, body):
        match body["max_tokens"]:
            case 1:
                return web.json_response({"error": {"message": "full\x1b[2J"}}, status=429)
            case 2:
                return await stream(request, token(), event({"error": {"message": "worker lost"}}))
            case 3:
                return await stream(request, token(), token())
            case 4:
                return await stream(request, b"data: <html>\n\n")
            case 5:
                response = await stream(request, token())
                request.transport.close()
                return response
        whole = token(finish_reason="stop")
        return await stream(request, whole[:9], whole[9:])

    server.reply = reply
    records = replay(server, [Request(n / 100, 8, n, (n,)) for n in range(1, 7)]).recording.records
    errors = ["HTTP 429: full [2J", "worker lost", "ended early", "not in OpenAI's format", "connection broke", ""]
    for record, error in zip(sorted(records, key=lambda record: record.arrival_s), errors, strict=True):
        assert error in record.error
        assert record.outcome == ("failed" if error else "completed")


def test_a_silent_server_times_out(server):
    server.reply = lambda request, body: asyncio.Future()
    (record,) = replay(server, [Request(0, 8, 1, (0,))], timeout_s=0.1).recording.records
    assert (record.outcome, record.error) == ("failed", "no complete reply in 0.1 s")


def test_a_dead_server_ends_the_run(server, monkeypatch):
    monkeypatch.setattr("baton.bench.replay.GIVE_UP_S", 0.1)
    server.stop()
    ended = replay(server, [Request(n / 20, 8, 1, (n,)) for n in range(1000)])
    assert "unreachable" in ended.cut_short
    assert 2 <= ended.sent == len(ended.recording.records) < 1000
    assert "cannot connect" in ended.recording.records[0].error


@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGHUP", "server"])
def test_a_run_cut_short_writes_what_it_measured(server, bench, ending):
    async def reply(request, body):
        return await (asyncio.Future() if body["max_tokens"] == 99 else answer(request, body))

    def end(process):
        wait_until(lambda: len(server.bodies) >= 3)
        server.stop() if ending == "server" else process.send_signal(getattr(signal, ending))

    server.reply = reply
    result = bench(server.url, trace=[(0, 3), (700, 99), (1500 if ending == "server" else 1e6, 99)], meanwhile=end)
    (run,) = result.runs
    outcomes = [record.outcome for record in run.records]
    if ending == "server":
        assert (outcomes, run.summary.failed) == (["completed", "failed", "failed"], 2)
    else:
        assert (outcomes, run.planned, result.status) == (["completed", "cancelled"], 3, 1)
        assert ending in run.cut_short


def test_a_refused_trial_stops_it_before_the_run(server, bench):
    async def refuse(request, body):
        return web.json_response({"error": {"message": "prompt must be a string"}}, status=400)

    server.reply = refuse
    result = bench(server.url)
    assert (result.status, result.runs, len(server.bodies)) == (1, [], 1)
    assert "prompt must be a string; --vocab-size, --text" in result.output


def test_a_real_cluster(bench, tmp_path):
    """Openings go remote, and what follows them is mostly cached and stays local."""
    trace = tmp_path / "turns.jsonl"
    lines = [(0, 2048, [0, 1, 2, 3]), (0, 2048, [4, 5, 6, 7]), (1, 2304, [0, 1, 2, 3, 8])]
    fields = ("timestamp", "input_length", "hash_ids")
    rows = [json.dumps(dict(zip(fields, line, strict=True), output_length=40)) for line in lines]
    options = [str(trace), "--prompt-scale=0.0625", "--output-scale=0.1", "--salt=1"]
    settings = ["model.block_tokens=16", "policy.type=threshold", "policy.max_local_prefill_tokens=64"]
    with serve(write_dense(tmp_path / "model", "llama"), *settings) as served:
        for part in (rows[:2], rows[2:]):
            trace.write_text("\n".join(part))
            result = bench(served.url, *options)
            assert result.status == 0, result.output
    cold, warm = (run.summary for run in result.runs)
    assert (cold.routes, cold.hit_rate, cold.failed) == ({"remote": 2}, 0, 0)
    assert cold.transferred_bytes > 0
    assert (warm.routes, warm.hit_rate, warm.transferred_bytes) == ({"local": 1}, 128 / 144, 0)
    assert [(record.prompt_tokens, record.output_tokens) for record in result.runs[0].records] == [(128, 4)] * 2


def test_agents_chat_with_a_real_cluster_and_hit_its_cache(bench):
    sizes = ["--system-tokens=32", "--opening-tokens=16", "--follow-up-tokens=4", "--reply-tokens=3"]
    with serve(V41_TINY, "model.block_tokens=8", "prefill.workers=0") as served:
        result = bench(served.url, "--chat", "--agents", "--concurrency=2", "--conversations=2", "--turns=3", *sizes)
    (run,) = result.runs
    assert run.summary.completed == 6
    later = sorted(run.records, key=lambda record: record.arrival_s)[2:]
    assert all(record.cached_tokens > record.prompt_tokens / 2 for record in later)
