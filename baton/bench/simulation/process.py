"""The loop of a worker's process, on simulated time."""

from baton import messages as m
from baton.bench.simulation.timeline import Timeline
from baton.worker.routers import Routers, Send
from baton.worker.worker import Worker


class WorkerProcess:
    """A real process polls. This one takes a turn only when a message, its device or its network wakes it."""

    worker: Worker

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.routers = Routers()
        self.inbox: list[m.ToWorker] = []
        self._held_until = 0.0
        self._wakes: set[float] = set()

    def clock(self) -> float:
        return max(self.timeline.now, self._held_until)

    def hold(self, until: float) -> None:
        """The host is busy: what is left of its turn happens then, and it takes no other before."""
        self._held_until = until
        self.wake(until)

    def receive(self, link: Send, batch: list[m.ToWorker]) -> None:
        self.inbox += self.routers.receive(link, batch)
        self.wake()

    def wake(self, moment: float = 0.0) -> None:
        if (moment := max(moment, self.clock())) not in self._wakes:
            self._wakes.add(moment)
            self.timeline.at(moment, self._on_wake)

    def turn(self) -> None:
        """Do all that can be done at this moment."""
        worker, inbox, self.inbox = self.worker, self.inbox, []
        for message in inbox:
            worker.handle(message)
        while worker.advance() and self._held_until <= self.timeline.now:
            if worker.outbox:
                self.routers.send(worker.take_messages())
        if outgoing := worker.take_messages():
            self.routers.send(outgoing)

    def _on_wake(self) -> None:
        self._wakes.remove(self.timeline.now)
        if self._held_until <= self.timeline.now:
            self.turn()
