import pytest

from baton.chat.loading import load_model_text
from tests.api.scripted import serve, wait_until
from tests.chat.folders import TINY, smollm2


def _running(folder, vocab_size):
    with serve(folder, vocab_size) as server:
        server.tokenizer = load_model_text(folder).tokenizer
        yield server


def _fresh(server):
    server.backend.reset()
    yield server
    wait_until(lambda: server.backend.running == 0)


@pytest.fixture(scope="session")
def _smollm2_server():
    yield from _running(smollm2(), 49152)


@pytest.fixture(scope="session")
def _deepseek_server():
    yield from _running(TINY, 512)


@pytest.fixture
def server(_smollm2_server):
    """SmolLM2's tokenizer and template. End of sequence is token 2."""
    yield from _fresh(_smollm2_server)


@pytest.fixture
def deepseek(_deepseek_server):
    """DeepSeek-V4.1's format. End of sequence is token 1."""
    yield from _fresh(_deepseek_server)
