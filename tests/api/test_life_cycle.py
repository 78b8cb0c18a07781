import asyncio
import logging
import socket

import grpc
import openai
import pytest
from prometheus_client import REGISTRY, Counter

from baton.errors import ConfigError, OverloadedError, RequestError, UnavailableError
from baton.proto.inference_pb2 import GenerateRequest
from baton.proto.inference_pb2_grpc import InferenceStub
from baton.router.api.servers import open_servers
from tests.api.scripted import HANG, MODEL, ScriptedBackend, config_with, send, serve, wait_until
from tests.chat.folders import TINY


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("script", [[HANG], [100, HANG]], ids=["queued", "decoding"])
def test_a_client_that_leaves_closes_every_generation(server, stream, n, script):
    server.backend.script = script
    with send(server, stream=stream, n=n):
        wait_until(lambda: server.backend.running == n)
    wait_until(lambda: server.backend.running == 0)
    assert len(server.backend.generations) == n


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error", "status"),
    [(OverloadedError("full"), 429), (UnavailableError("gone"), 503), (RequestError("a", "b"), 400)],
)
def test_a_refusal_gets_its_status(server, stream, error, status):
    server.backend.script = [error]
    response = server.http.post("/v1/completions", json={"prompt": [1], "stream": stream})
    assert (response.status_code, response.json()["error"]["message"]) == (status, str(error))
    assert response.headers.get("Retry-After") == (None if status == 400 else "1")


def test_one_refused_choice_refuses_the_request_and_ends_the_others(server):
    server.backend.script = lambda generation: [100, HANG] if generation.prompt == [1] else [HANG]
    with send(server, prompt=[[1], [2]], stream=True) as connection:
        wait_until(lambda: server.backend.running == 2)
        connection.settimeout(0.2)
        with pytest.raises(TimeoutError):
            connection.recv(1)
    server.backend.script = lambda generation: [100, HANG] if generation.prompt == [1] else [OverloadedError("full")]
    assert server.http.post("/v1/completions", json={"prompt": [[1], [2]], "stream": True}).status_code == 429
    wait_until(lambda: server.backend.running == 0)


@pytest.mark.parametrize(
    ("ending", "message", "status"),
    [
        ([UnavailableError("worker died")], "worker died", 503),
        ([], "before the reply was complete", 503),
        ([ConnectionResetError("private detail")], "internal error", 500),
    ],
)
def test_a_later_failure_is_never_a_success(server, caplog, ending, message, status):
    caplog.set_level(logging.DEBUG, "baton")
    server.backend.script = [100, *ending]
    chunks = server.sdk.completions.create(model=MODEL, prompt="a secret", stream=True)
    assert next(chunks).choices[0].text == "t"
    with pytest.raises(openai.APIError, match=message):
        next(chunks)
    response = server.http.post("/v1/completions", json={"prompt": "a secret"})
    assert response.status_code == status
    assert "private" not in response.text
    assert (f"{response.headers['x-request-id']} failed" in caplog.text) == (status == 500)
    assert "secret" not in caplog.text


def test_a_client_of_http_1_0_gets_its_events_without_chunks(server):
    body = b'{"prompt": [1], "stream": true, "max_tokens": 5}'
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        with connection.makefile("rb") as received:
            events = received.read().partition(b"\r\n\r\n")[2].split(b"\n\n")
    assert [event[:7] for event in events] == [b"data: {"] * 5 + [b"data: [", b""]


def test_readiness_follows_the_backend(server):
    assert server.http.get("/ready").status_code == 200
    server.backend.ailment = "the engine is wedged"
    assert server.http.get("/ready").json()["error"]["message"] == "the engine is wedged"
    server.backend.ready = False
    statuses = [server.http.get(path).status_code for path in ("/health", "/ready", "/v1/models", "/v1/cluster")]
    assert statuses == [200, 503, 200, 200]
    assert server.http.post("/v1/completions", json={"prompt": "hi"}).status_code == 503


def test_the_informational_routes(server):
    assert [(model.id, model.max_model_len) for model in server.sdk.models.list()] == [(MODEL, 256)]
    assert server.sdk.models.retrieve(MODEL).id == MODEL
    (worker,) = server.http.get("/v1/cluster").json()["workers"]
    assert (worker["id"], worker["role"], worker["blocks_pinned"]) == ("d0", "decode", 3)
    assert server.http.get("/v1/cluster").json()["decisions"][0]["reason"] == "long"
    tokenized = server.http.post("/tokenize", json={"prompt": "é 🙂<|im_end|>"}).json()
    assert (tokenized["tokens"][-1], tokenized["count"]) == (2, len(tokenized["tokens"]))
    assert server.http.post("/detokenize", json={"tokens": tokenized["tokens"]}).json() == {"prompt": "é 🙂<|im_end|>"}
    counter = Counter("server_test", "Seen through /metrics.")
    assert "server_test_total 0.0" in server.http.get("/metrics").text
    REGISTRY.unregister(counter)
    assert server.http.get("/nowhere").json()["error"]["message"] == "GET /nowhere: Not Found"
    assert server.http.get("/v1/completions").headers["Allow"] == "POST"


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_id_is_repeated_only_if_it_is_plain(server, stream):
    def answered(offered):
        body = {"prompt": [1], "stream": stream}
        return server.http.post("/v1/completions", json=body, headers={"X-Request-Id": offered}).headers["x-request-id"]

    assert answered("job-7") == "job-7"
    assert answered("<b> x").isalnum()


def test_the_request_id_and_trace_context_reach_the_backend(server):
    headers = {"x-request-id": "job-7", "traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    server.http.post("/v1/completions", json={"prompt": [1]}, headers=headers)
    with grpc.insecure_channel(server.address) as channel:
        list(InferenceStub(channel).Generate(GenerateRequest(text="a"), metadata=tuple(headers.items())))
    assert [(each.request_id, each.traceparent) for each in server.backend.generations] == [tuple(headers.values())] * 2


def test_the_model_may_have_another_name():
    with serve(TINY, 512, model_name="house") as server:
        assert server.http.post("/v1/completions", json={"prompt": [1], "model": "house"}).json()["model"] == "house"
        assert server.http.post("/v1/completions", json={"prompt": [1], "model": MODEL}).status_code == 404


def test_a_taken_port_names_its_key(server):
    async def start(**router):
        async with open_servers(config_with(**router), TINY, ScriptedBackend(512)):
            pass

    other = grpc.server(None)  # with gRPC's default, SO_REUSEPORT
    shared_port = other.add_insecure_port("127.0.0.1:0")
    other.start()
    try:
        for key, port in ("port", server.port), ("grpc_port", server.port), ("grpc_port", shared_port):
            with pytest.raises(ConfigError, match=rf"router\.{key}: .*{port}.*in use"):
                asyncio.run(start(**{key: port}))
    finally:
        other.stop(0)


def test_closing_the_servers_ends_requests_and_frees_the_ports():
    with serve(TINY, 512) as server:
        server.backend.script = [100, HANG]
        connection = send(server, stream=True)
        wait_until(lambda: server.backend.running == 1)
    assert server.backend.running == 0
    with connection, connection.makefile("rb") as received:
        assert b"[DONE]" not in received.read()
    for port in server.port, int(server.address.partition(":")[2]):
        socket.create_server(("127.0.0.1", port)).close()
