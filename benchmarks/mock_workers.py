"""Workers without a model, which answer Baton's router over its links and any other router over HTTP."""

import argparse
import asyncio
import json
import logging
from collections.abc import Callable

import zmq
import zmq.asyncio
from aiohttp import web

from baton import messages as m
from baton.cache.spec import CacheSpec, Field, Group
from baton.config.schema import Role
from baton.job_repeats import JobRepeats
from baton.sampling import Sample

_ROWS = (Field("rows", (512,), "uint8"),)
SPEC = CacheSpec(128, (Group("history", "history", _ROWS), Group("window", "window", _ROWS, lookback=127)))
VOCAB_SIZE = 512
STEP_S = 0.03
_EVENT = b'data: {"id":"cmpl-0","object":"text_completion","model":"mock","choices":[{"index":0,"text":" a"}]}\n\n'


def registration(role: Role, number: int, vocab_size: int = VOCAB_SIZE) -> m.Register:
    identity = m.Identity(f"{role}-{number}", role, "mock", 0)
    return m.Register(identity, {}, SPEC, vocab_size, 1 << 20, 256, 1024, m.Endpoint(b"", 0, 1 << 20, None))


class MockWorker:
    """Each step gives every stream one token."""

    def __init__(self, number: int, vocab_size: int) -> None:
        self._registration = registration("decode", number, vocab_size)
        self._streams: dict[Callable[[bool], None], int] = {}  # how to deliver a token -> how many are left
        self._frame: list[m.ToRouter] = []
        self._socket = zmq.asyncio.Context.instance().socket(zmq.DEALER)

    async def run(self, router_port: int, http_port: int) -> None:
        application = web.Application(client_max_size=1 << 24)
        application.router.add_post("/generate", self._generate)
        application.router.add_get("/{anything:.*}", self._describe)
        runner = web.AppRunner(application, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", http_port).start()
        self._socket.connect(f"tcp://127.0.0.1:{router_port}")
        self._frame.append(self._registration)
        await asyncio.gather(self._step(), self._listen())

    async def _step(self) -> None:
        while True:
            for deliver, left in self._streams.items():
                deliver(left == 1)
            self._streams = {deliver: left - 1 for deliver, left in self._streams.items() if left > 1}
            if self._frame:
                frame, self._frame = self._frame, []
                await self._socket.send(m.encode(frame))
            await asyncio.sleep(STEP_S)

    async def _listen(self) -> None:
        repeats = JobRepeats()
        while True:
            for message in map(repeats.restore, m.decode_to_worker(await self._socket.recv())):
                if isinstance(message, m.Generate):

                    def deliver(is_last: bool, request: int = message.request) -> None:
                        self._frame.append(m.Tokens(request, Sample([300]), "length" if is_last else None))

                    self._frame.append(m.Admitted(message.request, 0, None, 0))
                    self._streams[deliver] = message.job.sampling.max_tokens

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        tokens = json.loads(await request.read())["sampling_params"]["max_new_tokens"]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        steps: asyncio.Queue[bool] = asyncio.Queue()
        self._streams[steps.put_nowait] = tokens
        for _ in range(tokens):
            await steps.get()
            await response.write(_EVENT)
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def _describe(self, request: web.Request) -> web.Response:
        return web.json_response({})


async def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("router_port", type=int)
    parser.add_argument("http_ports", type=int, nargs="+", help="one for each worker")
    parser.add_argument("--vocab-size", type=int, default=VOCAB_SIZE)
    arguments = parser.parse_args()
    async with asyncio.TaskGroup() as workers:
        for number, port in enumerate(arguments.http_ports):
            workers.create_task(MockWorker(number, arguments.vocab_size).run(arguments.router_port, port))


if __name__ == "__main__":
    logging.getLogger("aiohttp.server").disabled = True  # a router may probe for gRPC
    asyncio.run(_main())
