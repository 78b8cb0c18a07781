import signal

import pytest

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
