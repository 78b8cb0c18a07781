import asyncio
import json
import signal
import subprocess
import sys
from unittest import mock

import pytest
from aiohttp import web
from typer.testing import CliRunner

from baton.bench.acceptance.checks import Acceptance, Standards, judge_answers, judge_equality, judge_routes
from baton.bench.acceptance.same_replies import SECOND_TURN, Pair, Reply
from baton.bench.gsm8k import Answer
from baton.bench.records import Serving
from baton.bench.synthetic import converse, long_agents
from baton.cli.commands import app
from baton.errors import BatonError
from tests.support.served import serve, wait_until

PUBLISHED = Standards(1, False, 65536, 64, 51, 96.36, 4.0, 1024)
ALONE = Reply([5, 6], [-0.5, -1.25], "remote", 0)
SERVING = {"data": [{"id": "scripted", "max_model_len": 4096}]}
HIT = ALONE._replace(route="local", cached_tokens=128)
RECOMMENDED = [f"{role}.{key}=2" for role in ("prefill", "decode") for key in ("tp", "ep")]
RECOMMENDED += ["prefill.attention_cp=true", "decode.attention_dp=true"]


@pytest.mark.parametrize("context", [2048, 65536])
def test_the_agents_are_those_of_the_published_figures(context):
    load = converse(long_agents(16, context))
    assert sum(each.prompt_tokens for each in load.requests) / 160 == pytest.approx(context, rel=0.1)
    assert load.ideal_hit_rate() == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize(
    ("other", "bits", "tokens"),
    [
        (HIT, True, True),
        (HIT._replace(logprobs=[-0.5, -1.2500001]), False, True),
        (HIT._replace(token_ids=[5, 7]), False, False),
        (ALONE, False, False),  # nothing was cached, so nothing was shown
    ],
)
def test_one_differing_bit_fails(other, bits, tokens):
    pairs = [Pair("in a batch", ALONE, ALONE), Pair("after a prefix hit", ALONE, other)]
    assert [judge_equality(pairs, tokens_only=each).passed for each in (False, True)] == [bits, tokens]
    assert judge_equality(pairs, tokens_only=False).finding.endswith("differed after a prefix hit") == (
        other.cached_tokens > 0 and not bits
    )
    assert judge_routes(pairs).passed == (other.route == "local")


@pytest.mark.parametrize("rounds_state", [False, True])
def test_a_second_turn_may_differ_only_with_recurrent_state(rounds_state, monkeypatch):
    pairs = [Pair("after a prefix hit", ALONE, HIT), Pair(SECOND_TURN, ALONE, HIT._replace(token_ids=[5, 7]))]
    monkeypatch.setattr("baton.bench.acceptance.checks.ask_in_every_way", mock.AsyncMock(return_value=pairs))
    server = mock.AsyncMock(**{"call.return_value.workers": [{"rounds_state": rounds_state}]})
    assert asyncio.run(Acceptance(server, PUBLISHED, [], [])._replies())[1].passed == rounds_state


@pytest.mark.parametrize(
    ("right", "length", "passed"), [(1271, 4.0, [True, True]), (1255, 3.5, [True, False]), (1245, None, [False, False])]
)
def test_accuracy_may_fall_short_only_by_chance(right, length, passed):
    served = Serving(route="local", acceptance_length=length)
    answers = [Answer(index=index, correct=index < right, served=served) for index in range(1319)]
    assert [each.passed for each in judge_answers(answers, 32, PUBLISHED)] == passed


@pytest.mark.thorough
def test_the_mini_passes_all_but_the_released_models_scores(reference_data, device, tmp_path):
    """On a GPU, the two ranks of each worker share it, and every setting that shapes a result is at its default."""
    options = ["--shots=0", "--limit=8", "--max-tokens=16", "--context=256", "--clients=2", f"--out={tmp_path / 'out'}"]
    options += ["--link-gb-per-s=0.01", "--stream-tokens-per-s=0.1", *["--tokens-only"] * (device.type == "cpu")]
    routing = "policy.type=threshold", "policy.max_local_prefill_tokens=100"
    with serve(reference_data / "golden" / "deepseek-v4.1-mini", *RECOMMENDED, *routing) as served:
        arguments = ["accept", str(reference_data / "gsm8k" / "test.jsonl"), f"--url={served.url}", *options]
        result = CliRunner().invoke(app, arguments)
    print(result.output)
    assert isinstance(result.exception, BatonError), result.exception
    report = json.loads((tmp_path / "out").read_text())
    assert {each["check"]: each["passed"] for each in report["checks"]} == {
        **dict.fromkeys(("links", "routes", "equal bits", "speed"), True),
        **dict.fromkeys(("GSM8K", "acceptance length"), False),
    }
    assert not report["passed"]


def test_no_report_is_overwritten_or_left_empty(arguments, tmp_path):
    with pytest.raises(BatonError, match=r"cannot create .* File exists"):
        CliRunner().invoke(app, [*arguments, f"--out={tmp_path / 'test.jsonl'}"], catch_exceptions=False)
    with pytest.raises(BatonError, match="no decode worker"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert not (tmp_path / "out").exists()


@pytest.fixture
def arguments(server, tmp_path):
    (tmp_path / "test.jsonl").write_text('{"question": "One?", "answer": "#### 1"}\n')
    return ["accept", str(tmp_path / "test.jsonl"), "--shots=0", f"--url={server.url}", f"--out={tmp_path / 'out'}"]


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGHUP"])
def test_a_run_cut_short_fails_and_keeps_what_it_found(server, arguments, tmp_path, ending):
    server.models, server.reply = SERVING, lambda request, body: asyncio.Future()
    with subprocess.Popen([sys.executable, "-m", "baton", *arguments]) as process:
        wait_until(lambda: server.bodies)
        process.send_signal(getattr(signal, ending))
    report = json.loads((tmp_path / "out").read_text())
    assert (process.returncode, report["passed"], report["cut_short"]) == (1, False, f"stopped by {ending}")
    assert [each["check"] for each in report["checks"]] == ["links"]


@pytest.mark.parametrize(
    ("models", "key", "cause"),
    [({"status": "ok"}, "", "cannot list the models"), ({"data": []}, "", "cannot list"), (SERVING, "a\nb", "ASCII")],
)
def test_a_wrong_address_or_key_is_named(server, arguments, monkeypatch, models, key, cause):
    server.models = models
    monkeypatch.setenv("BATON_API_KEY", key)
    with pytest.raises(BatonError, match=cause):
        CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_another_kind_of_server_fails_each_check_with_its_cause(server, arguments, tmp_path):
    async def reply(request, body):
        if "logprobs" not in body:
            return web.json_response({"error": {"message": "no key"}}, status=401)
        return web.json_response({"choices": [{"text": "a"}], "usage": {"prompt_tokens_details": None}})

    server.models, server.reply = SERVING, reply
    with pytest.raises(BatonError, match="the cluster failed: links, replies, speed, GSM8K"):
        CliRunner().invoke(app, [*arguments, "--context=64", "--clients=1"], catch_exceptions=False)
    findings = [each["finding"] for each in json.loads((tmp_path / "out").read_text())["checks"]]
    assert "lacks its token ids" in findings[1] and "no key; set BATON_API_KEY" in findings[2]
