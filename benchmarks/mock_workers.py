"""Workers without a model, which answer Baton's router over its links and any other router over HTTP."""

import asyncio
import json
import logging
import sys
from collections.abc import Callable

import zmq
import zmq.asyncio
from aiohttp import web

from baton import messages as m
from baton.cache.spec import CacheSpec, Field, Group
from baton.config.schema import Role
from baton.sampling import Sample

_ROWS = (Field("rows", (512,), "uint8"),)
SPEC = CacheSpec(128, (Group("history", "history", _ROWS), Group("window", "window", _ROWS, lookback=127)))
VOCAB_SIZE = 512
STEP_S = 0.03
_EVENT = b'data: {"id":"cmpl-0","object":"text_completion","model":"mock","choices":[{"index":0,"text":" a"}]}\n\n'


def registration(role: Role, number: int) -> m.Register:
    identity = m.Identity(f"{role}-{number}", role, "mock", 0)
    return m.Register(identity, {}, SPEC, VOCAB_SIZE, 1 << 20, 256, 1024, m.Endpoint(b"", 0, 1 << 20, None))


class MockWorker:
    """Each step gives every stream one token."""

    def __init__(self, number: int) -> None:
        self._number = number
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
        self._frame.append(registration("decode", self._number))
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
        while True:
            for message in m.decode_to_worker(await self._socket.recv()):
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


async def _main(router_port: int, *http_ports: int) -> None:
    await asyncio.gather(*(MockWorker(number).run(router_port, port) for number, port in enumerate(http_ports)))


if __name__ == "__main__":
    logging.getLogger("aiohttp.server").disabled = True  # a router may probe for gRPC
    asyncio.run(_main(*map(int, sys.argv[1:])))
