"""Simulated time."""

import heapq
from collections.abc import Callable
from itertools import count


class Timeline:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()

    @property
    def next_moment(self) -> float | None:
        return self._due[0][0] if self._due else None

    def at(self, moment: float, action: Callable[[], object]) -> None:
        """Actions at one moment run in the order in which they were added."""
        heapq.heappush(self._due, (max(moment, self.now), next(self._order), action))

    def run(self) -> None:
        while self._due:
            self.now, _, action = heapq.heappop(self._due)
            action()
