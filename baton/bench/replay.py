"""Sends a workload to a server in open loop: each request at its own time, whatever became of the others."""

import asyncio
import time
from typing import Any

import msgspec
from msgspec import Struct

from baton.bench.prompts import Prompts
from baton.bench.records import Record, Recording
from baton.bench.server import Server, ServerError, UnreachableError
from baton.bench.workload import Request, Workload

GIVE_UP_S = 10.0  # of nothing but refused connections


class Bodies(Struct, frozen=True):
    """Makes the body of each request."""

    model: str
    prompts: Prompts
    as_text: bool = False
    extra: dict[str, Any] = {}  # None removes a field

    def encode(self, request: Request) -> bytes:
        fields = {
            "model": self.model,
            "prompt": self.prompts.text(request) if self.as_text else self.prompts.token_ids(request),
            "max_tokens": request.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return msgspec.json.encode({name: value for name, value in (fields | self.extra).items() if value is not None})


class Replay:
    def __init__(self, server: Server, workload: Workload, bodies: Bodies) -> None:
        self._server, self._workload, self._bodies = server, workload, bodies
        self.recording = Recording()
        self.sent = 0
        self.cut_short = ""
        self._start = 0.0
        self._unreachable_since: float | None = None
        self._dispatcher: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Returns when every request that was sent has its record."""
        self._dispatcher = asyncio.create_task(self._dispatch())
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

    async def _dispatch(self) -> None:
        async with asyncio.TaskGroup() as group:
            for index, request in enumerate(self._workload.requests):
                body = self._bodies.encode(request)  # ahead of its time
                if index == 0:
                    self._start = time.perf_counter()
                await asyncio.sleep(request.arrival_s - self._now())
                group.create_task(self._send(request, body))

    async def _send(self, request: Request, body: bytes) -> None:
        self.sent += 1
        delay = max(0.0, self._now() - request.arrival_s)
        record = Record(arrival_s=request.arrival_s, prompt_tokens=request.prompt_tokens, send_delay_s=delay)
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
        async for chunk in self._server.stream_completion(body):
            if chunk.choices and not finish_reason:
                deliveries.append(self._now())
                finish_reason, closed_empty = chunk.choices[0].finish_reason, not chunk.choices[0].text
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
