import signal
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from baton.bench.report import read_report
from baton.bench.simulation import timed_runner
from baton.bench.simulation.cluster import Simulator
from baton.bench.simulation.costs import Costs, StepTimes, read_costs
from baton.bench.summary import Targets, summarise
from baton.bench.synthetic import Conversations, converse
from baton.bench.workload import Request, Workload
from baton.cache.spec import CacheSpec, Field, Group
from baton.cli.commands import app
from baton.config.load import load_config
from baton.engine.step_time import StepShape, StepTimeModel
from baton.errors import BatonError
from baton.router.adaptive import Adaptive
from baton.router.policy import Rule
from tests.support.dense_checkpoints import write_dense
from tests.support.recording import record_calls

MEASURED = Path(__file__).parents[2] / "examples" / "costs" / "v41-slice-h200.json"
# A step takes 10 ms and 0.1 ms for each prompt token, and a token has 1 kB.
ROUND = Costs(
    model="made up",
    device="nothing",
    method="",
    settings=[],
    max_length=1 << 16,
    step_tokens=1024,
    block_counts={"kv": 4096},
    cache_spec=CacheSpec(64, (Group("kv", "history", (Field("kv", (250,), "float32"),)),)),
    timings=[(StepShape(batch, 0, 0, 0, 0, 0, batch), 0.01) for batch in (1, 64)]
    + [(StepShape(0, 0, 1, tokens, 0, 0, last), 0.01 + tokens * 1e-4) for tokens in (8, 64, 1024) for last in (0, 1)],
)


def play(workload, *settings, link=1e9, **traits):
    recording = Simulator(workload, replace(ROUND, **traits), link).run(load_config(overrides=settings))
    return sorted(recording.records, key=lambda record: (record.arrival_s, record.prompt_tokens))


def prompts(*arrivals_and_lengths, reply=5):
    requests = [Request(at, length, reply, (number,)) for number, (at, length) in enumerate(arrivals_and_lengths)]
    return Workload("by hand", 1 << 16, tuple(requests))


def test_one_request_takes_what_its_steps_and_its_last_parcel_add_up_to():
    (local,) = play(prompts((0, 1280)), "prefill.workers=0")
    assert (local.first_token_s, local.end_to_end_s) == pytest.approx((0.148, 0.188))
    (remote,) = play(prompts((0, 1280)), "policy.type=always_remote", link=1e8)
    assert remote.serving.transferred_bytes == 1280e3
    assert remote.first_token_s == pytest.approx(0.148 + 256e3 / 1e8 + 0.002)  # the first chunk's parcel overlaps


def test_the_door_delays_a_request_but_not_its_arrival():
    (record,) = (
        Simulator(prompts((0, 1280)), ROUND, 1e9, 0.005).run(load_config(overrides=["prefill.workers=0"])).records
    )
    assert (record.arrival_s, record.first_token_s, record.end_to_end_s) == pytest.approx((0, 0.153, 0.193))


def test_a_prompt_waits_for_the_decode_step_that_is_already_launched():
    workload = prompts((0, 100), (0.055, 950), reply=50)  # the first one's steps end at each 10 ms
    plain, behind = (play(workload, "prefill.workers=0", runs_ahead=each) for each in (False, True))
    assert (plain[1].first_token_s, behind[1].first_token_s) == pytest.approx((0.005 + 0.105, 0.015 + 0.105))
    assert behind[0].first_token_s == plain[0].first_token_s


def test_a_host_that_computes_attends_to_a_hand_off_only_between_steps():
    workload = prompts((0, 100), (0.055, 950), reply=50)
    free, held = (play(workload, "policy.type=threshold", host_computes=each)[1] for each in (False, True))
    assert free.first_token_s == pytest.approx(0.005 + 0.105 + 960e3 / 1e9 + 0.002)
    # It is admitted at 60 ms and says so at 70, is offered the parcel at 175, reads it at 180 and unpacks it at 190.
    assert held.first_token_s == pytest.approx(0.19 + 0.001 - 0.055)


@pytest.mark.parametrize("traits", [{}, {"host_computes": True}, {"runs_ahead": True}], ids=str)
def test_skipping_uneventful_steps_changes_nothing(monkeypatch, traits):
    def times():
        records = play(workload, "policy.type=threshold", "decode.workers=2", "decode.max_running=4", **traits)
        return [value for each in records for value in (each.first_token_s, each.p99_gap_s, each.end_to_end_s)]

    workload = converse(Conversations(count=10, per_second=5, pause_s=1))
    skipping = times()
    monkeypatch.setattr(timed_runner, "_MOST_REPEATS", 1)
    assert skipping == pytest.approx(times())


def test_attention_dp_ranks_step_together_and_a_prompt_delays_its_siblings_stream():
    workload, local = prompts((0, 100), (0.055, 950), reply=50), "prefill.workers=0"
    apart, together = play(workload, local, "decode.workers=2"), play(workload, local, ranks=2, attention_dp=True)
    assert [each.serving.decode_worker for each in together] == ["decode-0.0", "decode-0.1"]
    assert (apart[0].p99_gap_s, together[0].p99_gap_s) == pytest.approx((0.01, 0.105), abs=1e-3)


def test_a_siblings_prompt_is_paced_and_never_timed_as_decoding(monkeypatch):
    recorded = record_calls(monkeypatch, StepTimeModel, "record")
    monkeypatch.setattr(Adaptive, "rule", lambda policy, situation: Rule(10_000, "paced", chunk_tokens=300))
    stream, beside = play(prompts((0, 100), (0.2, 3000), reply=100), ranks=2, attention_dp=True)
    assert beside.serving.route == "local" and beside.serving.decode_worker != stream.serving.decode_worker
    assert stream.p99_gap_s == pytest.approx(0.04, abs=1e-3)
    assert max(seconds for (_, shape, _, seconds), _ in recorded if not shape.tokens) < 0.011


def test_a_rank_keeps_its_drafts_and_its_graphs_beside_a_siblings_prompt(monkeypatch):
    steps = record_calls(monkeypatch, timed_runner.TimedRunner, "launch")
    costs = replace(read_costs(MEASURED.with_stem("v41-slice-h200-drafts")), ranks=2, attention_dp=True)
    config = load_config(overrides=["prefill.workers=0", "speculation.shorten=false"])
    Simulator(prompts((0, 100), (0.1, 16_000), reply=200), costs, 1e9).run(config)
    mixed = [(runner, plan) for (runner, plan), _ in steps if plan.streams and plan.needs.prompts and not plan.prompts]
    assert len(mixed) == 2 and all(plan.width == 5 for _, plan in mixed)
    assert all(runner.process.worker.engine.scheduler.buckets.choose(plan.needs, 5) for runner, plan in mixed)


def test_each_role_has_its_own_costs_and_their_ranks():
    quick = replace(ROUND, ranks=4, timings=[(shape, seconds / 2) for shape, seconds in ROUND.timings])
    simulator = Simulator(prompts((0, 1024)), ROUND, 1e12, prefill_costs=quick)
    (record,) = simulator.run(load_config(overrides=["policy.type=always_remote", "prefill.tp=4"])).records
    assert record.first_token_s == pytest.approx(0.1124 / 2 + 0.002, abs=1e-4)
    with pytest.raises(BatonError, match="differ from those of its costs, tp=1"):
        simulator.run(load_config(overrides=["decode.tp=4"]))


def test_clients_keep_to_their_conversations():
    workload = converse(Conversations(count=6, turns=3, agents=True))
    records = Simulator(workload, ROUND, 1e9).run_clients(load_config(), 2).records
    under_way = [sum(0 <= at.arrival_s - it.arrival_s < it.end_to_end_s - 1e-9 for it in records) for at in records]
    assert len(records) == 18 and max(under_way) == 2
    assert sum(each.cached_tokens > 512 for each in records) == 12


def test_a_late_prompt_yields_to_one_that_can_be_in_time():
    workload = prompts((0, 4000), (1, 40_000), (1.5, 8000))
    assert [each.first_token_s < 2 for each in play(workload, "policy.type=always_remote")] == [True, False, False]
    _, late, in_time = play(workload, "policy.type=adaptive", "policy.gap_ms=11")
    assert (late.serving.reason, late.outcome, in_time.serving.route) == ("late_anyway", "completed", "remote")
    assert in_time.first_token_s < 1.1


def test_a_late_prompt_does_not_yield_to_one_that_waits_for_its_prefix():
    requests = Request(0, 4000, 5, (0,)), Request(1, 40_000, 5, (1,)), Request(1.5, 40_100, 5, (1,))
    _, leader, follower = play(Workload("by hand", 1 << 16, requests), "policy.type=adaptive", "policy.gap_ms=11")
    assert leader.serving.reason == "late_anyway"
    assert leader.first_token_s < 4.6 and follower.first_token_s < 4.2  # 40 steps take 4.4 s


def test_adaptive_keeps_gaps_that_local_prefill_breaks_and_beats_both_extremes():
    workload = converse(Conversations(count=120, per_second=7, turns=2, pause_s=2, opening_tokens=2000))
    simulator, layout = Simulator(workload, ROUND, 1e9), ["prefill.workers=1", "decode.workers=3"]
    adaptive, remote, local = (
        summarise(simulator.run(load_config(overrides=[*layout, f"policy.type={kind}"])), Targets())
        for kind in ("adaptive", "always_remote", "always_local")
    )
    assert adaptive.reasons["sooner_locally"] and adaptive.p99_gap_s.p90 <= 0.05 < local.p99_gap_s.p90
    assert adaptive.goodput > max(remote.goodput, local.goodput)


def test_saturation_leaves_out_the_end_where_one_worker_computes_alone():
    config = load_config(overrides=["prefill.workers=4", "policy.type=always_remote"])
    even, lopsided = (
        Simulator(prompts(*[(0, 1024)] * 39, (0, last)), ROUND, 1e12).saturation(config) for last in (1024, 30_000)
    )
    assert lopsided == even == pytest.approx(4 / 0.1124, rel=0.01)


@pytest.mark.parametrize("count", [8, 400])
def test_saturation_has_the_limit_of_the_decode_places_however_few_the_requests(count):
    config = load_config(overrides=["decode.max_running=8", "policy.type=always_remote"])
    simulator = Simulator(prompts(*[(0, 8)] * count, reply=1001), ROUND, 1e12)
    assert simulator.saturation(config) == pytest.approx(8 / 10, rel=0.02)


def test_refused_requests_count_towards_saturation():
    config = load_config(overrides=["decode.cache_tokens=4096", "policy.type=always_remote"])
    clean, mixed = (
        Simulator(prompts(*pattern * 20), ROUND, 1e12).saturation(config)
        for pattern in ([(0, 1024)], [(0, 1024), (0, 5000)])
    )
    assert mixed == pytest.approx(2 * clean)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_a_sweep_cut_short_says_so_and_keeps_its_runs(tmp_path, ending):
    rates = [f"--rate={rate}" for rate in range(1, 200)]
    command = [sys.executable, "-m", "baton", "simulate", f"--costs={MEASURED}", f"--out={tmp_path}", *rates]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("1 of 199"))
        process.send_signal(ending)
        said = process.stderr.read()
    runs = read_report(tmp_path / "report.json").runs
    assert process.returncode == 1 and f"cut short after {len(runs)} of 199 runs" in said


def test_a_small_cache_preempts_and_a_prompt_that_cannot_fit_fails():
    workload = prompts(*[(0, 500)] * 6, (0.1, 5000), reply=400)
    records = play(workload, "policy.type=always_remote", "decode.cache_tokens=2048")
    assert [(each.outcome, each.output_tokens) for each in records] == [("completed", 400)] * 6 + [("failed", 0)]
    assert "the limit is 2048" in records[-1].error


def test_the_fit_follows_the_measured_steps_where_the_device_is_the_limit():
    costs = read_costs(MEASURED)
    times = StepTimes(costs)
    steady = [(shape, seconds) for shape, seconds in costs.timings if not 0 < shape.tokens < 8000]
    assert len(steady) > 30
    assert all(times.seconds(shape) == pytest.approx(seconds, rel=0.05) for shape, seconds in steady)


def test_a_step_that_a_graph_holds_costs_what_it_is_padded_to():
    def prompt(tokens, tail=8):
        return StepShape(0, 0, 1, tokens, 0, tail, 1)

    graphs, eager = [(64, 16), (128, 16), (256, 16)], [(prompt(512), 0.1), (prompt(1024), 0.2)]
    timings = [*ROUND.timings[:2], *((prompt(tokens), tokens * 1e-4) for tokens, _ in graphs), *eager]
    times = StepTimes(replace(ROUND, graphs=graphs, timings=timings))
    assert [times.seconds(prompt(tokens)) for tokens in (9, 65, 128)] == pytest.approx([0.0064, 0.0128, 0.0128])
    assert times.seconds(prompt(128, tail=17)) > 0.02


def test_the_command_sweeps_recommends_and_imports_no_torch(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from baton.cli.commands import main; main()"
    options = ["--workers=2", "--policy=adaptive", "--policy=64", "--saturation=0.5", "--conversations=4"]
    command = [sys.executable, "-c", script, "simulate", f"--costs={MEASURED}", f"--out={tmp_path}", *options]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    runs = read_report(tmp_path / "report.json").runs
    assert [run.label for run in runs] == ["1:1 adaptive", "1:1 threshold 64", "2 aggregated"]
    assert all(run.simulated and run.summary.completed == 16 for run in runs)
    assert f"Recommended, by simulation: {max(runs, key=lambda run: run.summary.goodput).label}." in output
    assert "(simulated)" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("option", "error"),
    [
        ("--layout=3:0", "PREFILL:DECODE"),
        ("--door-ms=nan", "finite number"),
        ("--layout=900:1", "at most 256"),
        ("--policy=adaptiv", "expected adaptive"),
        ("--policy=nowhere:Mine", "cannot import nowhere"),
        (f"--costs={__file__}", "not from `baton measure`"),
    ],
)
def test_a_bad_option_is_named(tmp_path, option, error):
    with pytest.raises(BatonError, match=error):
        CliRunner().invoke(
            app, ["simulate", f"--costs={MEASURED}", f"--out={tmp_path}", option], catch_exceptions=False
        )


def test_measured_costs_can_be_simulated(tmp_path):
    settings = ["step_tokens=32", "max_running=4", "cache_tokens=4096"]
    arguments = ["measure", str(write_dense(tmp_path, "llama")), f"--out={tmp_path / 'costs.json'}", "--context=128"]
    CliRunner().invoke(app, [*arguments, *(f"--set=decode.{each}" for each in settings)], catch_exceptions=False)
    costs = read_costs(tmp_path / "costs.json")
    assert costs.host_computes == ("CPU" in costs.device) != costs.runs_ahead
    assert {shape.decodes for shape, _ in costs.timings if not shape.tokens} == {1, 2, 4}
    assert any(shape.decodes and shape.tokens and shape.pairs > 128 * shape.tokens for shape, _ in costs.timings)
    (record,) = Simulator(prompts((0, 100)), costs, 1e9).run(load_config(overrides=["prefill.workers=0"])).records
    assert record.output_tokens == 5 and record.first_token_s > record.p99_gap_s > 0
    with pytest.raises(BatonError, match="exists"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_drafts_shorten_a_reply_by_how_often_they_are_accepted():
    def decoding_s(acceptance, *settings):
        simulator = Simulator(prompts((0, 100), reply=600), costs, 1e9, acceptance=acceptance)
        (record,) = simulator.run(load_config(overrides=["prefill.workers=0", *settings])).records
        return record.end_to_end_s - record.first_token_s

    costs = read_costs(MEASURED.with_stem("v41-slice-h200-drafts"))
    plain = decoding_s(1, "speculation.method=none")
    assert decoding_s(1) < plain / 2.5 < decoding_s(0.6) < plain
    assert plain < decoding_s(0) < 1.1 * plain < decoding_s(0, "speculation.shorten=false")
