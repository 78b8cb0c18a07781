"""What a noisy neighbour sends in benchmarks.neighbours. Each load is built first, so that only sending it is timed."""

import asyncio
import base64
import gzip
import http.client
import io
import json
import random
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import grpc
from PIL import Image

from baton.proto import inference_pb2 as pb

BODY_BYTES = 32 * 2**20 - 1024  # the largest allowed body, less room for the fields around its bulk
MILLION = 1_000_000
SOCKETS = 5000
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GENERATE = "/baton.v1.Inference/Generate"


class Ports(NamedTuple):
    http: int
    grpc: int
    workers: int


class Load(NamedTuple):
    send: Callable[[Ports], set[object]]  # returns the statuses that it got
    statuses: set[object]  # those that it may get
    size: int = 0  # the bytes of its bodies, after decompression
    sockets: int = 0


def post(port: int, path: str, body: bytes, headers: dict[str, str] | None = None) -> int:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=100)
    connection.request("POST", path, body, headers or {})
    response = connection.getresponse()
    response.read()
    connection.close()
    return response.status


def _posting(path: str, fields: dict[str, Any], status: int) -> Load:
    body = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
    return Load(lambda ports: {post(ports.http, path, body)}, {status}, len(body))


def _repeating(path: str, field: str, item: bytes, status: int) -> Load:
    """The largest body that is one list of `item`."""
    body = b'{"%b":[%b%b]}' % (field.encode(), (item + b",") * (BODY_BYTES // (len(item) + 1)), item)
    return Load(lambda ports: {post(ports.http, path, body)}, {status}, len(body))


def _chat(content: object, **fields: object) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}


def _prose(characters: int) -> str:
    words = ["the", "router", "keeps", "each", "stream", "going", "while", "it", "reads", "a", "long", "prompt."]
    return " ".join(random.Random(characters).choices(words, k=characters // 4))[:characters]


def _calling(request: bytes, status: str, compression: grpc.Compression | None = None) -> Load:
    def send(ports: Ports) -> set[object]:
        with grpc.insecure_channel(f"127.0.0.1:{ports.grpc}") as channel:
            try:
                list(channel.unary_stream(GENERATE)(request, compression=compression))
            except grpc.RpcError as error:
                return {error.code().name}
        return {"OK"}

    return Load(send, {status}, min(len(request), BODY_BYTES))


def _conversation() -> Load:
    text, messages = _prose(200), []
    for turn in range(4000):
        messages += [{"role": "user", "content": f"{turn} {text}"}, {"role": "assistant", "content": text}]
    return _posting(CHAT, {"messages": messages[:-1], "max_tokens": 1}, 200)


def _most_values() -> Load:
    count = 2**17 - 16
    filler = [["x" * (BODY_BYTES // count - 6)]] * count
    return _posting(CHAT, _chat("Hello", metadata={"filler": filler}), 200)


def _image() -> Load:
    file = io.BytesIO()
    Image.frombytes("RGB", (2880, 2880), random.Random(0).randbytes(3 * 2880**2)).save(file, "PNG", compress_level=0)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return _posting(CHAT, _chat([{"type": "image_url", "image_url": {"url": url}}]), 200)


def _compressed() -> Load:
    body = gzip.compress(b" " * 2**26) * 16
    headers = {"Content-Encoding": "gzip"}
    return Load(lambda ports: {post(ports.http, COMPLETIONS, body, headers)}, {413}, BODY_BYTES)


def _many_bodies() -> Load:
    one, count = _posting(COMPLETIONS, {"prompt": _prose(BODY_BYTES)}, 400), 24

    def send(ports: Ports) -> set[object]:
        with ThreadPoolExecutor(count) as pool:
            return set().union(*pool.map(one.send, [ports] * count))

    return Load(send, {400, 429}, count * one.size)


def with_grammar(n: int, characters: int) -> dict[str, Any]:
    schema = {"type": "object", "description": "x" * characters, "properties": {"answer": {"type": "integer"}}}
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return {"prompt": [300] * 16, "n": n, "max_tokens": 4, "response_format": response_format}


def _idle(port_name: str) -> Load:
    def send(ports: Ports) -> set[object]:
        with ExitStack() as held:
            for _ in range(SOCKETS):
                held.enter_context(socket.create_connection(("127.0.0.1", getattr(ports, port_name)), timeout=30))
            time.sleep(2)
            return {post(ports.http, COMPLETIONS, b'{"prompt": [300], "max_tokens": 1}')}

    return Load(send, {200}, sockets=SOCKETS)


def _byte_a_second() -> Load:
    """Half of the clients are in the middle of their heads, and half of their bodies."""
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"
    beginnings = [head + b"X-Slow: ", head + b"Content-Length: 30000000\r\n\r\n"] * 500

    def send(ports: Ports) -> set[object]:
        with ExitStack() as held:
            clients = [held.enter_context(socket.create_connection(("127.0.0.1", ports.http))) for _ in beginnings]
            for pieces in [beginnings] + 4 * [[b"1"] * len(clients)]:
                for client, piece in zip(clients, pieces, strict=True):
                    client.sendall(piece)
                time.sleep(1)
            return {post(ports.http, COMPLETIONS, b'{"prompt": [300], "max_tokens": 1}')}

    return Load(send, {200}, sockets=len(beginnings))


def _burst() -> Load:
    """Every socket sends a request at the same moment, once as its first and once as its second."""
    request = b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 15\r\n\r\n" + b'{"prompt": "a"}'

    def send(ports: Ports) -> set[object]:
        statuses: set[object] = set()
        with ExitStack() as held:
            clients = [held.enter_context(socket.create_connection(("127.0.0.1", ports.http))) for _ in range(SOCKETS)]
            for _ in range(2):
                for client in clients:
                    client.sendall(request)
                for client in clients:
                    response = http.client.HTTPResponse(client)
                    response.begin()
                    response.read()
                    statuses.add(response.status)
        return statuses

    return Load(send, {200}, sockets=SOCKETS)


def _idle_calls(method: str) -> Load:
    """Calls on one connection, which send an empty request if they watch the router's health, and otherwise none."""

    async def open_calls(ports: Ports) -> None:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{ports.grpc}") as channel:
            calls = []
            for _ in range(SOCKETS):
                calls.append(
                    channel.unary_stream(method)(b"") if "Watch" in method else channel.stream_stream(method)()
                )
                await asyncio.sleep(0.0005)
            await asyncio.sleep(1)

    def send(ports: Ports) -> set[object]:
        asyncio.run(open_calls(ports))
        return {post(ports.http, COMPLETIONS, b'{"prompt": [300], "max_tokens": 1}')}

    return Load(send, {200}, sockets=SOCKETS)


def _tiny_chunks() -> Load:
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"
    request = head + b"1\r\n \r\n" * MILLION + b"0\r\n\r\n"

    def send(ports: Ports) -> set[object]:
        with socket.create_connection(("127.0.0.1", ports.http), timeout=100) as client:
            client.sendall(request)
            return {int(client.recv(100).split()[1])}

    return Load(send, {400}, len(request))


LOADS: dict[str, Callable[[], Load]] = {
    "ids": lambda: _repeating(COMPLETIONS, "prompt", b"300", 400),
    "ids-million": lambda: _posting(COMPLETIONS, {"prompt": [300] * MILLION, "max_tokens": 1}, 200),
    "ids-batch": lambda: _posting(COMPLETIONS, {"prompt": [[300] * MILLION] * 8, "max_tokens": 1}, 200),
    "objects": lambda: _repeating(CHAT, "messages", b"{}", 413),
    "most-values": _most_values,
    "text": lambda: _posting(COMPLETIONS, {"prompt": _prose(BODY_BYTES)}, 400),
    "text-escapes": lambda: _posting(CHAT, _chat("\n" * (BODY_BYTES // 2)), 400),
    "text-emoji": lambda: _posting(CHAT, _chat("\N{GRINNING FACE}" * (BODY_BYTES // 4)), 400),
    "text-long": lambda: _posting(CHAT, _chat(_prose(1_600_000)), 200),
    "conversation": _conversation,
    "image": _image,
    "gzip": _compressed,
    "tiny-chunks": _tiny_chunks,
    "many-bodies": _many_bodies,
    "grpc-ids": lambda: _calling(
        pb.GenerateRequest(token_ids={"ids": [1] * BODY_BYTES}).SerializeToString(), "INVALID_ARGUMENT"
    ),
    "grpc-objects": lambda: _calling(
        pb.GenerateRequest(chat={"messages": [{}] * 1024}).SerializeToString() * (BODY_BYTES // 2051),
        "RESOURCE_EXHAUSTED",
    ),
    "grpc-gzip": lambda: _calling(bytes(2**29), "RESOURCE_EXHAUSTED", grpc.Compression.Gzip),
    "grammar": lambda: _posting(COMPLETIONS, with_grammar(1024, MILLION), 200),
    "idle": lambda: _idle("http"),
    "idle-grpc": lambda: _idle("grpc"),
    "idle-workers": lambda: _idle("workers"),
    "idle-calls": lambda: _idle_calls(GENERATE),
    "watchers": lambda: _idle_calls("/grpc.health.v1.Health/Watch"),
    "burst": _burst,
    "slow": _byte_a_second,
}
