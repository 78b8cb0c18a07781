import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from baton.bench.report import read_report
from tests.bench.scripted import ScriptedServer


@pytest.fixture(autouse=True)
def hang_ups_count():
    """Under nohup, the commands that these tests start would ignore SIGHUP."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before or signal.SIG_DFL)


@pytest.fixture
def server():
    server = ScriptedServer()
    yield server
    server.stop()


@pytest.fixture
def bench(tmp_path):
    """Runs the command, on a trace of (milliseconds, reply length) if there is one."""

    def bench(url, *options, trace=(), meanwhile=lambda process: None):
        command = [sys.executable, "-m", "baton", "bench", f"--url={url}", f"--out={tmp_path}/out", *options]
        if trace:
            lines = [{"timestamp": ms, "input_length": 9, "output_length": n, "hash_ids": [n]} for ms, n in trace]
            (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
            command.append(tmp_path / "trace.jsonl")
        environment = os.environ | {"BATON_API_KEY": "sesame"}
        with subprocess.Popen(command, env=environment, text=True, stdout=-1, stderr=subprocess.STDOUT) as process:
            try:
                meanwhile(process)
                output = process.communicate(timeout=120)[0]
            finally:
                process.kill()
        assert "Traceback" not in output
        assert (tmp_path / "out.html").exists() == (tmp_path / "out.json").exists()
        runs = read_report(tmp_path / "out.json").runs if (tmp_path / "out.json").exists() else []
        return SimpleNamespace(status=process.returncode, output=output, runs=runs)

    return bench
