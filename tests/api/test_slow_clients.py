"""Clients that send or read too slowly, with the limits on time shortened."""

import http.client
import itertools
import json
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from baton.errors import BatonError
from baton.router.api import limits
from baton.router.api.unfinished_request import PEEK_BYTES
from tests.api.scripted import HANG, send, wait_until

pytestmark = pytest.mark.timeout(60)

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
GENERATE = "/baton.v1.Inference/Generate"


@pytest.fixture
def impatient(deepseek, monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_SILENCE_SECONDS", 0.3)
    monkeypatch.setattr(limits, "GRPC_REQUEST_SECONDS", 0.3)
    return deepseek


def connect(server, opening=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=20)
    connection.sendall(opening)
    return connection


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.load(response)


def padded(size):
    return b'{"prompt": [1], "max_tokens": 1}'.ljust(size)


def silent_call(channel, method, stack):
    """A call whose request never comes."""
    ended = threading.Event()
    stack.callback(ended.set)
    return channel.stream_stream(method)(iter(ended.wait, True), timeout=20)


def test_a_client_that_sends_nothing_or_drips_its_head_is_dropped(impatient):
    with connect(impatient) as silent, connect(impatient, b"POST / HTTP/1.1\r\nX-Slow: ") as dripping:
        with pytest.raises(ConnectionError):
            for _ in range(400):
                dripping.sendall(b"a")
                time.sleep(0.05)
        assert silent.recv(1) == b""


@pytest.mark.parametrize("sent", [1, 2 * PEEK_BYTES])
def test_a_body_that_drips_gets_a_408(impatient, sent):
    with connect(impatient, HEAD % 10_000 + padded(sent)) as connection:
        status, body = response_on(connection)
    assert (status, body["error"]["code"]) == (408, "request_timeout")


def test_a_request_that_comes_byte_by_byte_is_answered_and_so_is_a_shorter_one_after_it(deepseek):
    with connect(deepseek) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for byte in HEAD % 40 + padded(40):
            connection.sendall(bytes([byte]))
            time.sleep(0.002)
        assert response_on(connection)[0] == 200
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        assert response_on(connection)[0] == 200


@pytest.mark.parametrize(
    ("opening", "status"),
    [(HEAD % (2**25 + 1), 413), (HEAD[:-2] % 40 + b"Expect: 100-continue\r\n\r\n", 100), (b"\x16\x03\x01 hello", 400)],
)
def test_a_head_that_can_be_answered_does_not_wait_for_its_body(deepseek, opening, status):
    with connect(deepseek, opening) as connection:
        assert int(connection.recv(12)[9:]) == status


def test_a_client_that_waits_for_its_reply_is_never_dropped(impatient):
    go_on = threading.Event()
    impatient.backend.script = [go_on, 1]
    with send(impatient) as waiting:
        wait_until(lambda: impatient.backend.running)
        with connect(impatient) as silent:
            assert silent.recv(1) == b""  # so the time limit has passed for both
        go_on.set()
        assert response_on(waiting)[0] == 200


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_client_that_stops_reading_loses_its_generation(impatient, protocol):
    backend, endless = impatient.backend, 10**7
    backend.max_length, backend.tokens_per_update, backend.script = endless + 1, 64, itertools.repeat(100)
    if protocol == "http":
        reader = send(impatient, stream=True, max_tokens=endless, logprobs=20)
    else:
        reader = impatient.grpc.stream([1], max_tokens=endless, top_logprobs=20)
        next(reader)
    with closing(reader):
        wait_until(lambda: backend.tokens_sent and not backend.running)
        if protocol == "grpc":
            with pytest.raises(BatonError, match="stopped reading"):
                list(reader)


def test_a_call_without_a_request_is_ended(impatient):
    with grpc.insecure_channel(impatient.address) as channel, ExitStack() as stack:
        assert "did not arrive within 0.3 s" in silent_call(channel, GENERATE, stack).details()


@pytest.mark.parametrize("method", [GENERATE, "/baton.v1.Inference/GetCluster", "/grpc.health.v1.Health/Check"])
def test_the_oldest_idle_call_gives_way_but_a_running_one_does_not(deepseek, monkeypatch, method):
    monkeypatch.setattr(limits, "MAX_IDLE_GRPC_CALLS", 2)
    deepseek.backend.script = [100, HANG]
    with grpc.insecure_channel(deepseek.address) as channel, ExitStack() as stack:
        next(stack.enter_context(closing(deepseek.grpc.stream([1]))))
        oldest = silent_call(channel, method, stack)
        watches = []
        while not oldest.done():  # its headers may reach the server after theirs
            watches.append(HealthStub(channel).Watch(HealthCheckRequest()))
            with suppress(grpc.RpcError):
                next(watches[-1])
        assert oldest.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "too many idle calls" in oldest.details()
        assert deepseek.backend.running == 1


@pytest.mark.parametrize(("grace_s", "refused"), [(0, "older"), (1000, "newer")])
def test_large_bodies_share_a_budget_that_an_unfinished_one_cannot_keep(deepseek, monkeypatch, grace_s, refused):
    size = 2 * limits.LARGE_BODY_BYTES
    monkeypatch.setattr(limits, "MAX_LARGE_BODIES_BYTES", size * 3 // 2)
    monkeypatch.setattr(limits, "LARGE_BODY_GRACE_SECONDS", grace_s)
    with connect(deepseek, HEAD % size + padded(size - 1)) as older:
        for _ in range(300):  # small requests pass meanwhile, and take more turns than the large body needs to be read
            assert deepseek.http.get("/health").status_code == 200
        assert deepseek.http.post("/v1/completions", content=padded(100)).status_code == 200
        statuses = {"newer": deepseek.http.post("/v1/completions", content=padded(size)).status_code}
        older.sendall(b" ")
        statuses["older"] = response_on(older)[0]
    assert statuses == {"older": 200, "newer": 200, refused: 429}
    assert deepseek.http.post("/v1/completions", content=padded(size)).status_code == 200
