"""Sends a workload to a server in open loop, each request at its own time, or with a fixed number under way."""

import asyncio
import itertools
import time
from typing import Any, Literal

import msgspec
from msgspec import Struct

from baton.bench.prompts import Prompts
from baton.bench.records import Record, Recording
from baton.bench.server import Server, ServerError, UnreachableError
from baton.bench.workload import Request, Workload

GIVE_UP_S = 10.0  # of nothing but refused connections
PromptForm = Literal["token ids", "text", "chat"]


class Bodies(Struct, frozen=True):
    """Makes the body of each request."""

    model: str
    prompts: Prompts
    form: PromptForm = "token ids"
    extra: dict[str, Any] = {}  # None removes a field

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.form == "chat" else "/v1/completions"

    def encode(self, request: Request) -> bytes:
        spell = {"token ids": self.prompts.token_ids, "text": self.prompts.text, "chat": self.prompts.messages}
        fields = {
            "model": self.model,
            "messages" if self.form == "chat" else "prompt": spell[self.form](request),
            "max_tokens": request.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return msgspec.json.encode({name: value for name, value in (fields | self.extra).items() if value is not None})


class Replay:
    def __init__(self, server: Server, workload: Workload, bodies: Bodies, concurrency: int | None = None) -> None:
        self._server, self._workload, self._bodies, self._concurrency = server, workload, bodies, concurrency
        self.recording = Recording()
        self.sent = 0
        self.cut_short = ""
        self._start = 0.0
        self._unreachable_since: float | None = None
        self._dispatcher: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Returns when every request that was sent has its record."""
        loop = self._closed_loop(self._concurrency) if self._concurrency else self._open_loop()
        self._dispatcher = asyncio.create_task(loop)
        try:
            await self._dispatcher
        except asyncio.CancelledError:
            if not self.cut_short:
                raise

    def stop(self, reason: str) -> None:
        if self._dispatcher and not self.cut_short and self._dispatcher.cancel():
            self.cut_short = reason

    def _now(self) -> float:
        return time.perf_counter() - self._start

    async def _open_loop(self) -> None:
        async with asyncio.TaskGroup() as group:
            for index, chain in enumerate(self._workload.chains()):
                body = self._bodies.encode(chain[0])  # ahead of its time
                if index == 0:
                    self._start = time.perf_counter()
                await asyncio.sleep(chain[0].arrival_s - self._now())
                group.create_task(self._send_on_time(chain, body))

    async def _send_on_time(self, chain: list[Request], first_body: bytes) -> None:
        await self._send(chain[0], first_body, chain[0].arrival_s)
        for request in chain[1:]:
            due_s, body = max(request.arrival_s, self._now()), self._bodies.encode(request)
            await asyncio.sleep(due_s - self._now())
            await self._send(request, body, due_s)

    async def _closed_loop(self, clients: int) -> None:
        chains = self._workload.chains()
        unsent = iter(chains)

        async def run_client() -> None:
            for request in itertools.chain.from_iterable(unsent):
                body = self._bodies.encode(request)
                await self._send(request, body, self._now())
                if self._unreachable_since is not None:  # otherwise a dead server would fail the whole load at once
                    await asyncio.sleep(GIVE_UP_S / 10)

        self._start = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for _ in range(min(clients, len(chains))):
                group.create_task(run_client())

    async def _send(self, request: Request, body: bytes, due_s: float) -> None:
        self.sent += 1
        delay = max(0.0, self._now() - due_s)
        record = Record(arrival_s=due_s, prompt_tokens=request.prompt_tokens, send_delay_s=delay)
        deliveries: list[float] = []
        try:
            await self._receive(body, record, deliveries)
        except ServerError as error:
            record.outcome, record.error = "failed", str(error)
            self._note_reachable(not isinstance(error, UnreachableError))
        except asyncio.CancelledError:
            record.outcome = "cancelled"
            raise
        finally:
            record.output_tokens = record.output_tokens or len(deliveries)
            self.recording.add(record, deliveries, self._now())

    async def _receive(self, body: bytes, record: Record, deliveries: list[float]) -> None:
        finish_reason, closed_empty = None, False
        async for chunk in self._server.stream(self._bodies.path, body):
            if chunk.choices and not finish_reason and not chunk.choices[0].only_opens:
                deliveries.append(self._now())
                finish_reason, closed_empty = chunk.choices[0].finish_reason, chunk.choices[0].is_empty
            if usage := chunk.usage:
                record.prompt_tokens = usage.prompt_tokens or record.prompt_tokens
                record.output_tokens = usage.completion_tokens or 0
                if details := usage.prompt_tokens_details:
                    record.cached_tokens = details.cached_tokens
            record.serving = chunk.baton or record.serving
            self._note_reachable(True)
        if finish_reason in (None, "abort", "error"):
            raise ServerError(f"the stream ended early (finish reason: {finish_reason or 'none'})")
        # A token may have no text, so only the count can tell whether an empty last chunk carried one.
        if closed_empty and len(deliveries) > max(1, record.output_tokens):
            deliveries.pop()

    def _note_reachable(self, reachable: bool) -> None:
        if reachable:
            self._unreachable_since = None
        elif self._unreachable_since is None:
            self._unreachable_since = self._now()
        elif self._now() - self._unreachable_since > GIVE_UP_S:
            self.stop(f"the server was unreachable for {GIVE_UP_S:g} s")
