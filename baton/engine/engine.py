"""The step loop: launch a step, plan the next behind it, and commit each when it has run."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from baton.engine.scheduler.plan import Outcome, Plan
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.speculation.draft_budget import DraftBudget
from baton.engine.step_time import StepShape, StepTimeModel

BUSY_WAIT_S = 50e-6  # between calls of `advance`, while the device is at work
# A request that arrives after a step has been planned misses it. So a long step has this share of its time to itself.
_PLAN_AFTER = 0.8
_LAUNCH_DECAY = 0.9  # each step, of the longest that a launch has lately taken


class RunningStep(Protocol):
    is_drawn: bool  # its sampling has been queued, so another step may be queued behind it

    def advance(self) -> bool: ...

    def result(self) -> Outcome: ...


class StepRunner(Protocol):
    def launch(self, plan: Plan) -> RunningStep: ...


class Launched(NamedTuple):
    plan: Plan
    step: RunningStep
    shape: StepShape
    padding: int


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: StepRunner,
        draft_budget: DraftBudget,
        *,
        overlap: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.draft_budget = draft_budget
        self.overlap = overlap
        self.step_times = StepTimeModel()
        self.on_step: Callable[[StepShape], None] = lambda shape: None
        self.launched: deque[Launched] = deque()
        self.plan_at = 0.0  # when to plan a step behind the oldest
        self._clock = clock
        self._planned: Plan | None = None  # and not yet launched
        self._launch_s = 0.0
        self._step_began = 0.0  # when the oldest launched step got the device

    @property
    def busy(self) -> bool:
        return bool(self.launched or self._planned)

    @property
    def is_awaited(self) -> bool:
        """Whether other ranks may have begun a step that needs this one."""
        return False

    def advance(self) -> bool:
        """Commit a finished step or launch a new one, without waiting. Returns whether either happened."""
        if not self.launched:
            return self._launch_next()
        oldest = self.launched[0].step
        if oldest.advance():
            self._commit(self.launched.popleft())
            return True
        has_room = self.overlap and len(self.launched) == 1 and oldest.is_drawn
        return has_room and self._clock() >= self.plan_at and self._launch_next()

    def _launch_next(self) -> bool:
        self._planned = self._planned or self.scheduler.plan(self._width())
        if not self._planned or self._would_block(self._planned):
            return False
        plan, self._planned = self._planned, None
        self._launch(plan)
        return True

    def _would_block(self, plan: Plan) -> bool:
        """Launched kernel by kernel behind a prompt, it could fill the device's queue, and hold that step's tokens."""
        buckets = self.scheduler.buckets
        is_behind_prompt = self.launched and self.launched[0].plan.needs.prompts
        return bool(is_behind_prompt and buckets.has_graphs and not buckets.choose(plan.needs, plan.width))

    def _launch(self, plan: Plan) -> None:
        shape, bucket = StepShape.of(plan), self.scheduler.buckets.choose(plan.needs, plan.width)
        padding = bucket.tokens - shape.tokens - shape.decodes - shape.drafts if bucket else 0
        began = self._clock()
        self.launched.append(Launched(plan, self.runner.launch(plan), shape, padding))
        self._launch_s = max(self._clock() - began, self._launch_s * _LAUNCH_DECAY)
        if len(self.launched) == 1:
            self._begin(began)

    def _commit(self, launched: Launched) -> None:
        plan, step, shape, padding = launched
        outcome, now = step.result(), self._clock()
        seconds = now - self._step_began
        self._begin(now)
        self.draft_budget.record(plan, outcome, seconds)
        self.step_times.record(shape, padding, seconds)
        if plan.chunks:  # an idle rank under attention DP takes steps that its scheduler did not plan
            self.scheduler.commit(plan, outcome)
        self.on_step(shape)

    def _begin(self, now: float) -> None:
        self._step_began = self.plan_at = now
        if self.launched and (oldest := self.launched[0]).shape.tokens:
            self.plan_at += _PLAN_AFTER * self.step_times.predict(oldest.shape, oldest.padding) - self._launch_s

    def _width(self) -> int:
        if not self.draft_budget.adapts:
            return self.draft_budget.widest
        scheduler, pace = self.scheduler, self.step_times.pace
        prompt_tokens = scheduler.prompt_tokens_due()
        prompt_s = prompt_tokens * pace.token_s if pace else float(prompt_tokens > 0)
        return self.draft_budget.width(sum(sequence.is_decoding for sequence in scheduler.running), prompt_s)
