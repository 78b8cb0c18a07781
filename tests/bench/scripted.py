"""An OpenAI server on loopback, in a thread, whose replies a test decides. It has none of Baton's extensions."""

import asyncio
import json
import threading

from aiohttp import web

from baton.bench.prompts import Prompts
from baton.bench.replay import Bodies, Replay
from baton.bench.server import Server
from baton.bench.workload import Workload


def event(content):
    return f"data: {json.dumps(content)}\r\n\r\n".encode()


def token(text=" word", finish_reason=None):
    return event({"choices": [{"text": text, "finish_reason": finish_reason}]})


async def stream(request, *pieces):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for piece in pieces:
        await response.write(piece)
    return response


async def answer(request, body):
    """As many tokens as were asked for, and then an empty chunk with the finish reason."""
    count = body["max_tokens"]
    usage = event({"choices": [], "usage": {"completion_tokens": count}})
    return await stream(request, b": ping\n\n", *[token()] * count, token("", "length"), usage, b"data: [DONE]\n\n")


def replay(server, requests, timeout_s=60, form="token ids", concurrency=None):
    async def run():
        async with Server(server.url, timeout_s) as client:
            replay = Replay(client, Workload("", 8, tuple(requests)), Bodies("scripted", Prompts(8), form), concurrency)
            await replay.run()
            return replay

    return asyncio.run(run())


class ScriptedServer:
    def __init__(self):
        self.reply = answer
        self.models = {"data": [{"id": "scripted"}]}
        self.bodies = []
        self.headers = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.url = self._call(self._start())

    def stop(self):
        if self._thread.is_alive():
            self._call(self._runner.cleanup())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self):
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._complete)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _models(self, request):
        return web.json_response(self.models)

    async def _complete(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.headers.append(request.headers)
        return await self.reply(request, body)
