"""Orders over HTTP and from the command line, to real processes."""

import pytest
from typer.testing import CliRunner

from baton.cli.commands import app
from baton.errors import BatonError
from tests.support.dense_checkpoints import write_dense
from tests.support.served import joined, serve, token_ids, wait_until
from tests.support.tiered import packs, tokens


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("administration")
    model = write_dense(folder / "model", "llama")
    with serve(model, "model.dtype=float32", "decode.workers=2", f"cache.disk_path={folder}/kv") as served:
        yield served


def baton(served, *words):
    return CliRunner().invoke(app, [*words, "--url", served.url], catch_exceptions=False).stdout


def roles(served):
    return {each["id"]: each["role"] for each in served.workers()}


def start_stream(served, prompt):
    """Returns its events so far, the rest of them, and its worker."""
    events = served.stream(prompt, max_tokens=500)
    first = [next(events)]
    (worker,) = (each["id"] for each in served.workers("decode") if each["requests"])
    return first, events, worker


def assert_moved_whole(served, prompt, events):
    moved = events[-1]["baton"]
    assert moved["migrations"] == 1 and (moved["pulled_bytes"] or moved["restored_tokens"]), moved
    assert joined(events)[0] == token_ids(served.complete(prompt, max_tokens=500, cache_salt="again"))


def test_a_worker_changes_role_under_a_stream_and_back(served):
    first, rest, worker = start_stream(served, prompt := tokens(600))
    pids = {each["pid"] for each in served.workers()}
    assert worker in baton(served, "role", worker, "prefill") and roles(served)[worker] == "prefill"
    (last,) = (name for name, role in roles(served).items() if role == "decode")
    with pytest.raises(BatonError, match="it is the last decode worker"):
        baton(served, "role", last, "prefill")
    assert_moved_whole(served, prompt, [*first, *rest])
    helpers = {served.complete(tokens(600, seed), max_tokens=1)["baton"]["prefill_worker"] for seed in range(1, 5)}
    assert worker in helpers
    for _ in range(2):  # the second has nothing to do
        assert served.call(f"/v1/cluster/workers/{worker}/role", {"role": "decode"}) == {"workers": [worker]}
    assert {each["pid"] for each in served.workers()} == pids and roles(served)[worker] == "decode"
    wait_until(lambda: all(len(each["links"]) == 1 for each in served.workers("decode")))


def test_a_flush_empties_every_tier(served):
    served.complete(prompt := tokens(600, 7))
    wait_until(lambda: packs(served.config.cache.disk_path))
    served.wait_until_idle()
    assert served.call("/v1/cache/flush", {"cache_salt": "mine"}, 400)["error"]["param"] == "cache_salt"
    assert packs(served.config.cache.disk_path)
    assert "disk" in baton(served, "status") and "Flushed" in baton(served, "flush")
    assert not packs(served.config.cache.disk_path)
    assert served.complete(prompt)["baton"]["uncached_tokens"] == 600


def test_bad_orders_are_refused_by_name(served):
    path = f"/v1/cluster/workers/{served.workers()[0]['id']}/role"
    for body, field in ({}, "role"), ({"role": "router"}, "role"), ({"role": 1}, "role"):
        assert served.call(path, body, 400)["error"]["param"] == field
    with pytest.raises(BatonError, match="no ready worker has the id 'a/b c'"):
        baton(served, "drain", "a/b c")
    with served.open("/v1/cache/flush", {}, {"Origin": "https://example.test"}) as from_a_page:
        assert from_a_page.status == 403


def test_a_drained_worker_hands_its_stream_over_and_leaves(served):
    first, rest, worker = start_stream(served, prompt := tokens(600, 8))
    assert worker in baton(served, "drain", worker)
    wait_until(lambda: worker not in roles(served))
    assert_moved_whole(served, prompt, [*first, *rest])
