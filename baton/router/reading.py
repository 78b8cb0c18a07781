"""Takes requests' tokens to their readers. Waking a task for each token would cost as much as sending it."""

import asyncio
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from baton.router.generation import Update
from baton.router.request import Request

T = TypeVar("T")


class Delivery:
    """Readers with news are called together once the frames at hand are digested, so a backlog joins up."""

    def __init__(self) -> None:
        self._due: list[Reader[Any]] = []

    def add(self, reader: "Reader[Any]") -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._run)
        self._due.append(reader)

    def _run(self) -> None:
        due, self._due = self._due, []
        for reader in due:
            reader.poll()


class Reader(Generic[T]):
    """Calls `read` only while a task waits in `next`, so the tokens of a client that is behind stay in the request."""

    def __init__(self, request: Request, read: Callable[[Update], T | None]) -> None:
        self._request = request
        self._read = read
        self._left_over: asyncio.Future[T] = asyncio.Future()

    async def next(self) -> T:
        """The first thing other than None that `read` returns."""
        self._left_over = asyncio.Future()
        self.poll()
        return await self._left_over

    def poll(self) -> None:
        if self._left_over.done():
            return
        request = self._request
        update, request.unread = request.unread, None
        try:
            if update is not None and (left_over := self._read(update)) is not None:
                self._left_over.set_result(left_over)
            elif request.error:
                self._left_over.set_exception(request.error)
        except Exception as error:  # it belongs to this request, and must not stop the other readers
            self._left_over.set_exception(error)
