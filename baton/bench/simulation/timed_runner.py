"""Runs an engine's steps by letting their measured time pass."""

from collections import deque
from dataclasses import dataclass
from random import Random

from baton.bench.simulation.costs import StepTimes
from baton.bench.simulation.process import WorkerProcess
from baton.engine.engine import Engine
from baton.engine.scheduler.plan import Chunk, Outcome, Plan
from baton.engine.step_time import StepShape
from baton.sampling import Sample

_MOST_REPEATS = 128


@dataclass
class _Step:
    runner: "TimedRunner"
    plan: Plan
    shape: StepShape
    began: float
    seconds: float
    repeats: int = 1  # it stands for this many steps alike
    is_drawn: bool = True

    @property
    def ends(self) -> float:
        return self.began + self.repeats * self.seconds

    def advance(self) -> bool:
        return self.runner.process.clock() >= self.ends

    def result(self) -> Outcome:
        return self.runner.finish(self)


class TimedRunner:
    """While a batch only decodes, one step may stand for many: it brings a token for each, as accepted drafts do."""

    def __init__(self, process: WorkerProcess, times: StepTimes, acceptance: float, *, host_computes: bool) -> None:
        """`acceptance` is the chance that a draft is accepted, if those before it were."""
        self.process = process
        self.skipped_s = 0.0  # in the repeats of steps
        self.last_step_s = 0.0
        self._times = times
        self._acceptance = acceptance
        self.host_computes = host_computes
        self._random = Random(0)
        self._steps: deque[_Step] = deque()

    @property
    def next_end(self) -> float | None:
        return self._steps[0].ends if self._steps else None

    @property
    def last_end(self) -> float:
        return self._steps[-1].ends if self._steps else self.process.clock()

    def engine_clock(self) -> float:
        """The engine times its steps, so it must see a repeated one as one."""
        return self.process.clock() - self.skipped_s

    def launch(self, plan: Plan) -> _Step:
        shape, now = StepShape.of(plan), self.process.clock()
        began = max(now, self.last_end)
        step = _Step(self, plan, shape, began, self._times.seconds(shape, began - now))
        self._steps.append(step)
        if self.host_computes:
            self.process.hold(step.ends)
        return step

    def finish(self, step: _Step) -> Outcome:
        self._steps.popleft()
        self.skipped_s += (step.repeats - 1) * step.seconds
        self.last_step_s, plan = step.seconds, step.plan
        for _ in range(step.repeats - 1):
            self.process.worker.engine.step_times.record(step.shape, 0, step.seconds)
        if plan.width:
            samples: list[Sample | str] = [self._verify(chunk, plan.width) for chunk in plan.streams]
        else:
            samples = [Sample(chunk.sequence.tokens[-1:] * step.repeats) for chunk in plan.streams]
        return Outcome(samples + [Sample(chunk.tokens[-1:]) for chunk in plan.prompts if chunk.samples], [])

    def start_repeating(self, engine: Engine) -> None:
        """Call it when a step has just begun, and nothing but steps has happened since the last plan."""
        streams, cache = engine.scheduler.running, engine.scheduler.cache
        if engine.draft_budget.widest or self.host_computes or not self._steps:
            return
        if any(step.plan.prompts or len(step.plan.streams) != len(streams) for step in self._steps):
            return
        repeats = min(_MOST_REPEATS, *(each.end - len(each.tokens) - 1 for each in streams))
        needed = len(streams) * cache.spec.blocks_for(repeats)
        if repeats > 1 and all(pool.available >= needed for pool in cache.pools.values()):
            for each in streams:
                cache.extend(each.table, len(each.tokens) + repeats)
            step = self._steps[0]
            midway = step.shape.decode_context + len(streams) * (repeats // 2)
            step.seconds = self._times.seconds(step.shape._replace(decode_context=midway))
            self._repeat(repeats)

    def stop_repeating(self) -> None:
        """Something has happened, so the engine must plan again when the step under way ends."""
        if self._steps and (step := self._steps[0]).repeats > 1:
            self._repeat(min(step.repeats, int((self.process.clock() - step.began) / step.seconds) + 1))

    def _repeat(self, repeats: int) -> None:
        oldest, *behind = self._steps
        oldest.repeats = repeats
        for step in behind:
            step.began = oldest.ends

    def _verify(self, chunk: Chunk, width: int) -> Sample:
        accepted = 0
        while accepted < width and self._random.random() < self._acceptance:
            accepted += 1
        return Sample(chunk.sequence.tokens[-1:] * (1 + accepted), drafted=width, accepted=accepted)
