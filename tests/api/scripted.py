"""The real servers on loopback, in a thread, in front of a backend that says what a test tells it to."""

import asyncio
import json
import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2
import openai
import uvloop
from msgspec.structs import replace

from baton.client import Client
from baton.config.schema import Config, ModelConfig, RouterConfig, SecurityConfig
from baton.errors import UnavailableError
from baton.router.api.servers import open_servers
from baton.router.generation import Limits, Planning, Served, Update, WorkerStatus
from baton.sampling import Logprobs

MODEL = "example/scripted"
SERVED = Served(
    route="remote", reason="long", uncached_tokens=7, transferred_bytes=2**33, prefill_worker="p0", decode_worker="d0"
)
WORKER = WorkerStatus(
    id="d0", role="decode", state="ready", host="127.0.0.1", pid=41, requests=2, blocks_pinned=3, transport="tcp"
)
HANG = object()


class ScriptedAdmin:
    orders = 0

    async def obey(self, *arguments):
        self.orders += 1
        return [WORKER.id]

    set_role = drain = flush = obey


class ScriptedBackend:
    """`script` lists tokens, events to wait for, an exception to raise or HANG. Or it makes such a list."""

    def __init__(self, vocab_size):
        self.vocab_size, self.admin = vocab_size, ScriptedAdmin()
        self.reset()

    def reset(self):
        self.script = range(100, 400)
        self.tokens_per_update = 1
        self.max_length = 256
        self.ready = True
        self.generations = []
        self.running = 0
        self.tokens_sent = 0
        self.ailment = None

    async def generate(self, generation, read):
        generation = replace(generation, prompt=list(generation.prompt))
        self.generations.append(generation)
        self.running += 1
        sampling = generation.sampling
        try:
            tokens, of_prompt = [], logprobs_of(generation.prompt[1:], sampling.prompt_logprobs)
            for count, step in enumerate(self.script(generation) if callable(self.script) else self.script, 1):
                if step is HANG:
                    await asyncio.Future()
                if isinstance(step, threading.Event):
                    await asyncio.to_thread(step.wait, 20)
                    continue
                if isinstance(step, Exception):
                    raise step
                tokens.append(step)
                finish = (
                    "stop" if step in sampling.stop_token_ids else "length" if count == sampling.max_tokens else None
                )
                if finish or len(tokens) == self.tokens_per_update:
                    await asyncio.sleep(0)
                    self.tokens_sent += len(tokens)
                    update = Update(tokens, logprobs_of(tokens, sampling.top_logprobs), finish, SERVED, 1, of_prompt)
                    if (left_over := read(update)) is not None:
                        yield left_over
                    tokens, of_prompt = [], []
                if finish:
                    return
        finally:
            self.running -= 1

    def limits(self):
        if not self.ready:
            raise UnavailableError("no decode worker is ready")
        return Limits(self.vocab_size, self.max_length)

    def trouble(self):
        return self.ailment if self.ready else "no decode worker is ready"

    def planning(self):
        return Planning()

    def decisions(self):
        return [SERVED]

    def workers(self):
        return [WORKER]


def logprobs_of(tokens, top):
    """The chosen token has -token/1024. The alternatives are ids 40, 41, ... with 0, -1, ..."""
    if top is None:
        return []
    return [
        Logprobs(-token / 1024, list(range(40, 40 + top)), [-float(rank) for rank in range(top)]) for token in tokens
    ]


def config_with(security=None, **router):
    router = RouterConfig(**{"port": 0, "grpc_port": 0, **router})
    return Config(model=ModelConfig(name=MODEL), router=router, security=SecurityConfig(**security or {}))


@contextmanager
def serve(folder, vocab_size, **settings):
    backend = ScriptedBackend(vocab_size)
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    opening = open_servers(config_with(**settings), folder, backend)
    servers = asyncio.run_coroutine_threadsafe(opening.__aenter__(), loop).result()
    url, address = f"http://127.0.0.1:{servers.port}", f"127.0.0.1:{servers.grpc_port}"
    try:
        with httpx2.Client(base_url=url, trust_env=False, timeout=60) as http, Client(address, timeout=60) as client:
            sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=http)
            yield SimpleNamespace(
                backend=backend,
                port=servers.port,
                address=address,
                http=http,
                sdk=sdk,
                grpc=client,
                drain=lambda timeout_s: asyncio.run_coroutine_threadsafe(servers.drain(timeout_s), loop),
            )
    finally:
        asyncio.run_coroutine_threadsafe(opening.__aexit__(None, None, None), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def send(server, **body):
    data = json.dumps({"prompt": [1], **body})
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=20)
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
    )
    return connection


def events(response):
    """The JSON events of a stream that ended well."""
    *data, done = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line]
    assert done == "[DONE]"
    return [json.loads(item) for item in data]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
