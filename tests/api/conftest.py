from contextlib import ExitStack

import pytest

from baton.chat.loading import load_model_text
from tests.api.agents import will_say
from tests.api.scripted import serve, wait_until
from tests.chat.folders import CASE_VOCAB, TINY, case_folder, smollm2


def _start(stack, folder, vocab_size):
    server = stack.enter_context(serve(folder, vocab_size))
    server.text = load_model_text(folder)
    server.tokenizer = server.text.tokenizer
    return server


def _fresh(server):
    server.backend.reset()
    yield server
    wait_until(lambda: server.backend.running == 0)


@pytest.fixture(scope="session")
def _servers():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def _smollm2_server(_servers):
    return _start(_servers, smollm2(), 49152)


@pytest.fixture(scope="session")
def _deepseek_server(_servers):
    return _start(_servers, TINY, 512)


@pytest.fixture
def server(_smollm2_server):
    """SmolLM2's tokenizer and template. End of sequence is token 2."""
    yield from _fresh(_smollm2_server)


@pytest.fixture
def deepseek(_deepseek_server):
    """DeepSeek-V4.1's format. End of sequence is token 1."""
    yield from _fresh(_deepseek_server)


@pytest.fixture(scope="session")
def case_server(_servers, tmp_path_factory):
    """Gives a reset server for a format of tests/data/cases. Each byte is a token, and so is each tag."""
    started = {}

    def get(name):
        if name not in started:
            started[name] = _start(_servers, case_folder(tmp_path_factory.mktemp(name), name), CASE_VOCAB)
        server = started[name]
        wait_until(lambda: server.backend.running == 0)
        server.backend.reset()
        server.backend.max_length = 8192
        will_say(server, "Yes.")
        return server

    return get


@pytest.fixture
def agent(case_server):
    """A model that may think, and that writes its calls as JSON, as Qwen3 does."""
    return case_server("json-calls")
