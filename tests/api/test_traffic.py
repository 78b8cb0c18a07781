import itertools
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client import REGISTRY

from baton.chat.tokenizer import Tokenizer
from baton.client import Client
from baton.errors import BatonError, OverloadedError, UnavailableError
from tests.api.scripted import HANG, MODEL, events, send, serve, wait_until
from tests.chat.folders import TINY

HELLO = [{"role": "user", "content": "Hello"}]


def counter(door, handler, status):
    """A function that says how many more responses there have been."""

    def total():
        labels = {"door": door, "handler": handler, "status": str(status)}
        return REGISTRY.get_sample_value("baton_responses_total", labels) or 0

    before = total()
    return lambda: total() - before


@pytest.mark.parametrize("n", [1, 2])
def test_a_deadline_cancels_the_generation(server, n):
    server.backend.script = [HANG]
    for stream in False, True:
        response = server.http.post("/v1/completions", json={"prompt": [1], "n": n, "stream": stream, "timeout": 0.05})
        assert (response.status_code, response.json()["error"]["code"]) == (504, "timeout")
        assert server.backend.running == 0
    with pytest.raises(BatonError, match=r"DEADLINE_EXCEEDED: .* 0\.05 s"):
        server.grpc.generate([1], timeout=0.05)
    with Client(server.address, timeout=0.2) as hurried, pytest.raises(BatonError, match="DEADLINE_EXCEEDED"):
        hurried.generate([1])
    wait_until(lambda: server.backend.running == 0)


def test_the_router_s_deadline_caps_a_request_s_and_ends_a_stream_with_an_error():
    timeouts = counter("http", "/v1/chat/completions", 504)
    with serve(TINY, 512, request_timeout_s=0.5) as server:
        server.backend.script = [100, HANG]
        with pytest.raises(openai.APIError, match=r"within 0\.5 s"):
            list(
                server.sdk.chat.completions.create(model=MODEL, messages=HELLO, stream=True, extra_body={"timeout": 99})
            )
        assert server.backend.running == 0
        wait_until(lambda: timeouts() == 1)


def test_draining_finishes_what_is_running_and_refuses_the_rest():
    go_on = threading.Event()
    with serve(TINY, 512) as server, ThreadPoolExecutor() as pool:
        server.backend.script = [100, go_on, 101, 1]
        over_grpc = pool.submit(server.grpc.generate, [1])
        over_http = pool.submit(server.http.post, "/v1/completions", json={"prompt": [1], "stream": True})
        wait_until(lambda: server.backend.running == 2)
        server.drain(0.01).result(20)
        drained = server.drain(60)
        assert [server.http.get(path).status_code for path in ("/ready", "/health", "/v1/cluster")] == [503, 200, 200]
        refused = server.http.post("/v1/completions", json={"prompt": [1]})
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        with pytest.raises(UnavailableError, match="shutting down"):
            server.grpc.generate([1])
        assert not drained.done()
        go_on.set()
        drained.result(20)
        assert over_grpc.result().token_ids == [100, 101, 1]
        assert events(over_http.result())[-1]["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("door", ["http", "grpc"])
def test_a_reader_that_stops_holds_back_only_its_own_reply(server, door):
    backend, endless = server.backend, 10**7
    backend.max_length, backend.tokens_per_update = endless + 1, 16
    backend.script = lambda generation: itertools.repeat(100) if generation.prompt == [1] else [2]
    if door == "http":
        reader = send(server, stream=True, max_tokens=endless, logprobs=20)
    else:
        reader = server.grpc.stream([1], max_tokens=endless, top_logprobs=20)
        next(reader)
    wait_until(lambda: backend.tokens_sent > 0)

    def only_others_progress():
        before = backend.tokens_sent
        for _ in range(20):
            assert server.http.post("/v1/completions", json={"prompt": [5]}).status_code == 200
        return backend.tokens_sent == before + 20

    wait_until(only_others_progress)
    assert backend.running == 1
    assert backend.tokens_sent < 100_000  # what the sockets' buffers hold
    reader.close()


def test_other_streams_progress_while_a_million_tokens_are_encoded(server, monkeypatch):
    backend, encode, progress = server.backend, Tokenizer.encode_prompt, []
    backend.max_length = 2**21
    backend.script = lambda generation: itertools.repeat(100) if generation.prompt == [1] else [2]

    def watched(*arguments, **options):
        before = backend.tokens_sent
        tokens = encode(*arguments, **options)
        progress.append(backend.tokens_sent - before)
        return tokens

    monkeypatch.setattr(Tokenizer, "encode_prompt", watched)
    with send(server, stream=True, max_tokens=2**20):
        wait_until(lambda: backend.running)
        usage = server.http.post("/v1/completions", json={"prompt": " a" * 10**6}).json()["usage"]
    assert usage["prompt_tokens"] == 10**6
    assert progress[0] > 500


def test_responses_are_counted_by_status(server):
    outcomes = [("http", "/v1/completions", status) for status in (200, 429, 499)]
    outcomes += [("grpc", "Generate", status) for status in ("OK", "RESOURCE_EXHAUSTED", "CANCELLED")]
    counts = [counter(*outcome) for outcome in outcomes]
    server.backend.script = lambda generation: {1: [100, HANG], 2: [2], 3: [OverloadedError("full")]}[
        generation.prompt[0]
    ]
    for token in 2, 3:
        server.http.post("/v1/completions", json={"prompt": [token]})
    server.grpc.generate([2])
    with pytest.raises(OverloadedError):
        server.grpc.generate([3])
    responses = server.grpc.stream([1])
    next(responses)
    with send(server):
        wait_until(lambda: server.backend.running == 2)
    responses.close()
    wait_until(lambda: [count() for count in counts] == [1] * 6)


def test_prompts_stay_out_of_the_log(server, caplog):
    caplog.set_level(logging.DEBUG)
    prompt = "my diagnosis"
    server.backend.script = [ValueError(prompt)]
    with send(server, prompt=prompt) as connection:
        assert b" 500 " in connection.recv(100)
    with pytest.raises(BatonError, match="INTERNAL"):
        server.grpc.generate(prompt)
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\nHost: x\r\n{prompt}\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)
    assert caplog.text.count("failed: ValueError") == 2
    assert "Error handling request" in caplog.text
    assert prompt not in caplog.text
