import pytest

from tests.bench.scripted import ScriptedServer


@pytest.fixture
def server():
    server = ScriptedServer()
    yield server
    server.stop()
