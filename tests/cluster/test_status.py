import signal
import socket
import subprocess
import sys

import pytest

from baton.cli.status import show_status
from baton.errors import BatonError


def test_only_broken_links_are_listed_below_the_workers(monkeypatch, capsys):
    worker = {"state": "ready", "host": "a", "pid": 1, "requests": 0, "blocks_pinned": 0, "cache_usage": 0}
    worker |= {"role": "decode", "tiers": {}}

    def printed(links):
        workers = [worker | {"id": "decode-1", "transport": "nixl/ucx", "links": links}]
        answer = {"workers": workers, "decisions": [], "planner": {"moves": []}}
        monkeypatch.setattr("baton.cli.status.read_cluster", lambda url: answer)
        show_status("http://127.0.0.1:1")
        return capsys.readouterr().out

    assert "Broken" not in printed({"prefill-1": 1e9})
    broken = printed({"prefill-1": 1e9, "prefill-2": 0}).partition("Broken KV links")[2]
    assert "decode-1 cannot read from prefill-2" in broken and "prefill-1" not in broken


def test_a_server_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr("baton.cli.http._ANSWER_S", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(BatonError, match=r"no answer .*timed out"):
        show_status(f"127.0.0.1:{silent.getsockname()[1]}")


def test_a_command_that_sigterm_cuts_short_does_not_succeed():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        command = [sys.executable, "-m", "baton", "status", f"--url=127.0.0.1:{silent.getsockname()[1]}"]
        with subprocess.Popen(command) as process, silent.accept()[0]:
            process.terminate()
            assert process.wait(30) == 128 + signal.SIGTERM
