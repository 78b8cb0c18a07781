"""A rank's dealings with the rest of its worker while that serves. A lone rank has only SIGTERM to hear."""

import signal
import time

from baton.engine.lockstep import Proposal
from baton.engine.step import Step
from baton.kv_transfer.shards import Copy
from baton.worker.ranks.bus import Bus, Drain, Finished, Message, Stop


class Crew:
    """After SIGTERM to any rank, the worker serves what it has until the deadline. Routers move whatever is left."""

    def __init__(self, bus: Bus | None, caches: int, drain_s: float) -> None:
        self.deadline: float | None = None
        self._bus = bus
        self._rank = bus.rank if bus else 0
        self.is_first = not self._rank
        self._drain_s = drain_s
        self._serving = set(range(caches))
        self._was_signalled = self._was_stopped = False

    @property
    def has_ended(self) -> bool:
        """A rank that has drained goes on, since the others need its experts."""
        return not self._serving if self.is_first else self._was_stopped

    def listen_for_sigterm(self) -> None:
        signal.signal(signal.SIGTERM, self._on_signal)

    def tell(self, message: Message) -> None:
        if self._bus:
            self._bus.send(message)

    def receive(self, timeout_s: float = 0) -> list[Step | Copy | Proposal]:
        if self._was_signalled and not self.deadline:
            self._begin_draining()
            self.tell(Drain())
        work = []
        for message in self._bus.receive(timeout_s) if self._bus else ():
            match message:
                case Step() | Copy() | Proposal():
                    work.append(message)
                case Drain():
                    self._begin_draining()
                case Finished(rank):
                    self._serving.discard(rank)
                case Stop():
                    self._was_stopped = True
        return work

    def finish(self) -> None:
        if self._rank in self._serving:
            self._serving.remove(self._rank)
            self.tell(Finished(self._rank))

    def _on_signal(self, *_: object) -> None:
        self._was_signalled = True

    def _begin_draining(self) -> None:
        self.deadline = self.deadline or time.monotonic() + self._drain_s
