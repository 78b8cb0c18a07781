import logging
import re
import socket
import threading

import grpc
import pytest
from prometheus_client import REGISTRY

from baton.errors import RequestError
from baton.router import background_log
from tests.api.scripted import serve, wait_until
from tests.chat.folders import TINY

START = r"127\.0\.0\.1:\d+ "
USAGE = r' prompt_tokens=3 cached_tokens=1 completion_tokens=2 route=remote worker="d0"'


@pytest.fixture
def lines(caplog):
    """A function that waits for this many lines, and returns all that there are."""
    caplog.set_level(logging.INFO, "baton.access")

    def logged():
        return [record.getMessage() for record in caplog.records if record.name == "baton.access"]

    return lambda count: wait_until(lambda: len(logged()) >= count) or logged()


@pytest.mark.parametrize("stream", [False, True])
def test_an_http_request_gets_one_line(deepseek, lines, stream):
    for polled in "/health", "/ready", "/metrics", "/v1/cluster":
        deepseek.http.get(polled)
    body = {"prompt": [5, 6, 7], "max_tokens": 2, "stream": stream}
    deepseek.http.post("/v1/completions", json=body, headers={"x-request-id": "mine"})
    (line,) = lines(1)
    assert re.fullmatch(START + r'http "POST /v1/completions" 200 \d+ms id=mine' + USAGE, line)


def test_a_grpc_call_gets_one_line(deepseek, lines):
    deepseek.grpc.generate([5, 6, 7], max_tokens=2)
    lines(1)
    with pytest.raises(RequestError):
        deepseek.grpc.generate([5], top_p=2)
    served, refused = lines(2)
    assert re.fullmatch(START + r'grpc "/baton.v1.Inference/Generate" OK \d+ms id=\w{32}' + USAGE, served)
    assert re.fullmatch(START + r'grpc "/baton.v1.Inference/Generate" INVALID_ARGUMENT \d+ms id=\w{32}', refused)


def test_a_client_s_text_cannot_forge_a_line_or_a_field(deepseek, lines):
    with socket.create_connection(("127.0.0.1", deepseek.port), timeout=20) as connection:
        path = b'/a"b%0Ac' + b"x" * 5000
        connection.sendall(b"GET %b HTTP/1.1\r\nHost: x\r\nx-request-id: a route=forged\r\n\r\n" % path)
        (line,) = lines(1)
    assert re.fullmatch(START + r'http "GET /a\\"b%0Acx{1,200}" 404 \d+ms id=\w{32}', line)


def test_keys_prompts_and_queries_stay_out(lines, monkeypatch):
    monkeypatch.setenv("BATON_API_KEYS", "secret-right")
    with serve(TINY, 512) as server, grpc.insecure_channel(server.address) as channel:
        for key in "secret-right", "secret-wrong":
            headers = {"authorization": f"Bearer {key}"}
            server.http.post(f"/v1/completions?key={key}", json={"prompt": "a secret"}, headers=headers)
        channel.unary_stream("/baton.v1.Inference/Generate")(b"", metadata=list(headers.items())).code()
        logged = lines(3)
    assert sorted(line.split('" ')[1].split()[0] for line in logged) == ["200", "401", "UNAUTHENTICATED"]
    assert "secret" not in "".join(logged)


def test_a_log_that_nobody_reads_loses_lines_and_holds_up_nothing(monkeypatch):
    monkeypatch.setattr(background_log, "_MAX_WAITING", 10)
    logger, handler, unblocked, written = logging.Logger("stuck"), logging.Handler(), threading.Event(), []
    handler.emit = lambda record: unblocked.wait() and written.append(record.args[0])
    logger.addHandler(handler)
    before = REGISTRY.get_sample_value("baton_log_lines_dropped_total")
    with background_log.logging_in_background(logger):
        for number in range(100):
            logger.info("%d", number)
        dropped = REGISTRY.get_sample_value("baton_log_lines_dropped_total") - before
        unblocked.set()
        wait_until(lambda: len(written) + dropped == 100)
    assert written[:10] == list(range(10))
    assert dropped >= 89
