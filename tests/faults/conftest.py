"""Real processes with tiny pools. Faults come from signals, and from a relay between the workers and the router."""

import itertools
import random

import pytest

from tests.support.dense_checkpoints import write_dense
from tests.support.lab import Lab
from tests.support.relay import Relay
from tests.support.served import serve, token_ids

THRESHOLD = 32
TINY = [
    "policy.type=threshold",
    f"policy.max_local_prefill_tokens={THRESHOLD}",
    "speculation.method=ngram",
    "transfer.timeout_s=3",
    "router.drain_s=5",
    "transfer.parcel_kib=16",  # two blocks
    "transfer.staging_parcels=4",
    *(f"{role}.{key}" for role in ("prefill", "decode") for key in ("cache_tokens=2048", "step_tokens=64")),
    "cache.host_gb=0",  # so that an eviction loses its blocks
    "decode.max_running=4",
    "decode.max_waiting=8",
]
_seeds = itertools.count()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_dense(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture(scope="session")
def tiny_settings():
    return TINY


@pytest.fixture(scope="session")
def new_prompt():
    """Each is unlike all before it, so nothing of it is cached."""
    return lambda length: random.Random(next(_seeds)).choices(range(3, 500), k=length)


@pytest.fixture(scope="package")
def baseline(model):
    """One idle, aggregated worker, without speculation."""
    with serve(model, "prefill.workers=0", "model.dtype=float32") as served:
        yield served


@pytest.fixture(scope="package")
def shared_lab(model, baseline, tmp_path_factory):
    with Lab(model, tmp_path_factory.mktemp("logs"), *TINY) as lab:
        lab.relay = Relay(lab.config.router.worker_port)
        lab.settings.append(f"router.addresses=127.0.0.1:{lab.relay.port}")
        lab.router = lab.start("router")
        for role, drafts in (("prefill", 1), ("prefill", 4), ("decode", 3), ("decode", 7)):
            lab.start(role, f"speculation.draft_tokens={drafts}")  # which need not agree

        def check(prompt, completion=None, **options):
            """Assert that a completion, made now unless it is given, is the baseline's. Returns how it was served."""
            completion = completion or lab.complete(prompt, **options)
            assert token_ids(completion) == token_ids(baseline.complete(prompt, **options))
            return completion["baton"]

        lab.check = check
        lab.restore()
        yield lab
        lab.relay.close()


@pytest.fixture
def lab(shared_lab, new_prompt):
    """After every scenario nothing is pinned or counted as load, and a fresh request takes the remote route."""
    yield shared_lab
    shared_lab.wait_until_idle()
    shared_lab.restore()
    assert shared_lab.check(new_prompt(100))["route"] == "remote"
    assert not any("Traceback" in component.log for component in shared_lab.components)
