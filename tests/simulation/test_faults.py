import inspect
import logging
import os
import subprocess
import sys
import textwrap

import pytest

from baton.engine.scheduler.scheduler import Scheduler
from baton.kv_transfer.peer_source import PeerSource
from baton.kv_transfer.sender import Sender
from baton.kv_transfer.tiers.tier import Tier
from baton.kv_transfer.tiers.writer import TierWriter
from baton.router.core import Router
from tests.simulation import faults
from tests.simulation.__main__ import simulate

# A method, a piece of its source, what replaces that, and how the simulation notices.
PLANTED = {
    "a parcel is not verified": (PeerSource._settle, "!= parcel.offer.checksums[:-1]", "is None", "wrong reply"),
    "an offer is not verified": (PeerSource._fetch, "!= [offer.header_checksum()]", "is None", "wrong reply"),
    "a moved request starts again": (Router._migrate, "request.extend_job()", "pass", "wrong reply"),
    "blocks are freed under a launched step": (Scheduler.plan, "if self._steps_in_flight:", "if False:", "wrong reply"),
    "a cancelled transfer keeps its blocks": (Sender.cancel, "self._cache.unpin", "len", "pinned|never answered"),
    "a stored block is not verified": (Tier._read, "!= pack.checksums", "is pack.checksums", "wrong reply"),
    "a block is saved though reused": (TierWriter._finish, "== count", ">= count", "wrong reply"),
    "a lost lender is waited for": (Router._take_work_from, "self._loans.withdraw", "id", "never answered"),
    "a lost hand-off is not restarted": (Router._take_work_from, "self._start_handoff", "slice", "never answered"),
}
# These take thousands of requests to show.
RARE = {
    "a stored block is not verified",
    "blocks are freed under a launched step",
    "a block is saved though reused",
    "a lost lender is waited for",
}


@pytest.fixture(autouse=True)
def _no_warnings(caplog):
    """Each fault draws some. `python -m tests.simulation --verbose` shows those of a seed that fails."""
    caplog.set_level(logging.CRITICAL, "baton")


def test_overlapping_faults_spoil_no_request(thorough):
    counts, _ = simulate(0, 30_000 if thorough else 2500)
    kinds = [*faults.CHANCES, *(fault.__name__.replace("_", " ") for fault in faults.FAULTS)]
    wanted = [f"fault: {kind}" for kind in kinds]
    wanted += ["migrations", "pulls", "cancelled", "restores", "changes of role", "moves with their blocks"]
    while missing := [what for what in wanted if not counts[what]]:
        assert counts["accepted"] < 10_000, missing
        counts += simulate(counts["seeds"], 1)[0]
    assert min(counts[f"answered by the {route} route"] for route in ("local", "remote")) > counts["accepted"] / 5


def test_a_seed_replays_in_another_process():
    command = [sys.executable, "-m", "tests.simulation", "--seed=3", "--requests=1"]
    output = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert f"digest {simulate(3, 1)[1]}\n" in output and simulate(4, 1)[1] != simulate(3, 1)[1]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.thorough) if name in RARE else name for name in PLANTED]
)
def test_a_fault_planted_in_the_real_code_is_caught(name, monkeypatch):
    method, right, wrong, complaint = PLANTED[name]
    source, module, defined = textwrap.dedent(inspect.getsource(method)), inspect.getmodule(method), {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), vars(module), defined)
    monkeypatch.setattr(f"{module.__name__}.{method.__qualname__}", defined[method.__name__])
    with pytest.raises(AssertionError, match=complaint):
        simulate(0, 30_000)
