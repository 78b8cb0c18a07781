"""The step loop that both roles run."""

from collections import deque

from baton.engine.plan import Plan
from baton.engine.runner import Runner
from baton.engine.sampler import PendingSamples
from baton.engine.scheduler import Scheduler


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, *, overlap: bool) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self._overlap = overlap
        self._launched: deque[tuple[Plan, PendingSamples]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._launched)

    def advance(self) -> bool:
        """Digest a finished step or launch a new one, without waiting. Returns whether either happened."""
        if self._launched and self._launched[0][1].ready():
            plan, samples = self._launched.popleft()
            self.scheduler.commit(plan, samples.result())
            return True
        if self._may_launch() and (planned := self.scheduler.plan()):
            self._launched.append((planned, self.runner.launch(planned)))
            return True
        return False

    def _may_launch(self) -> bool:
        if not self._launched:
            return True
        # Behind a prefill, a launch could fill the device's queue and block, holding that step's tokens back.
        return self._overlap and len(self._launched) == 1 and self._launched[0][0].is_decode
