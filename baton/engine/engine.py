"""The step loop that both roles run."""

import time
from collections import deque
from collections.abc import Callable, Iterable

from baton.engine.runner.runner import Runner
from baton.engine.runner.step import Span
from baton.engine.sampling.sampler import PendingStep
from baton.engine.scheduler.plan import Plan
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.speculation.draft_budget import DraftBudget
from baton.engine.step_time import StepShape, StepTimeModel

BUSY_WAIT_S = 50e-6  # between calls of `advance`, while the device is at work


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, throttle: DraftBudget, *, overlap: bool) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.meter = StepTimeModel(scheduler.graph_tokens)
        self.on_launch: Callable[[Plan], None] = lambda plan: None
        self.on_step: Callable[[StepShape], None] = lambda shape: None
        self._throttle = throttle
        self._overlap = overlap
        self._launched: deque[tuple[Plan, PendingStep]] = deque()
        self._step_began = 0.0  # when the oldest launched step got the device

    @property
    def busy(self) -> bool:
        return bool(self._launched)

    @property
    def is_awaited(self) -> bool:
        """Whether other ranks may have begun a step that needs this one."""
        return False

    def advance(self) -> bool:
        """Digest a finished step or launch a new one, without waiting. Returns whether either happened."""
        if self._launched and self._launched[0][1].advance():
            self._digest(*self._launched.popleft())
            return True
        return self._may_launch() and self._launch_next()

    def _launch_next(self) -> bool:
        if plan := self.scheduler.plan(self._width()):
            self._launch(plan)
        return plan is not None

    def _launch(self, plan: Plan, padding: Iterable[Span] = ()) -> None:
        if not self._launched:
            self._step_began = time.perf_counter()
        self._launched.append((plan, self.runner.launch(plan, padding)))
        self.on_launch(plan)

    def _digest(self, plan: Plan, step: PendingStep) -> None:
        outcome, began, self._step_began = step.result(), self._step_began, time.perf_counter()
        if plan.is_decode:
            self._throttle.record(plan.width, outcome.samples, self._step_began - began)
        shape = StepShape.of(plan)
        self.meter.record(shape, self._step_began - began)
        self.scheduler.commit(plan, outcome)
        self.on_step(shape)

    def _width(self) -> int:
        return self._throttle.width(sum(sequence.is_decoding for sequence in self.scheduler.running))

    def _may_launch(self) -> bool:
        if not self._launched:
            return True
        plan, step = self._launched[0]
        # Behind a prefill, a launch could fill the device's queue and block, holding that step's tokens back.
        return self._overlap and len(self._launched) == 1 and plan.is_decode and step.is_drawn
