"""Runs a real scheduler's plans by letting their time pass."""

from collections.abc import Callable
from dataclasses import dataclass

from baton.bench.simulation.costs import Costs, StepTimes
from baton.bench.simulation.timeline import Timeline
from baton.engine.scheduler.plan import Outcome, Plan
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.step_time import StepShape, StepTimeModel
from baton.sampling import Sample

_LONGEST_STRETCH = 128


@dataclass
class _Stretch:
    """One step or, while only decoding, several alike."""

    plan: Plan
    shape: StepShape
    began: float
    step_s: float
    steps: int


class SimulatedEngine:
    def __init__(
        self,
        scheduler: Scheduler,
        costs: Costs,
        times: StepTimes,
        timeline: Timeline,
        on_steps: Callable[[list[float]], None],
    ) -> None:
        """`on_steps` is given the moments at which the steps just committed ended."""
        self.meter = StepTimeModel(scheduler.graph_tokens)
        self._scheduler = scheduler
        self._costs = costs
        self._times = times
        self._timeline = timeline
        self._on_steps = on_steps
        self._stretch: _Stretch | None = None
        self._queued_s = 0.0  # the decode step that a real engine would have launched behind the one just ended

    @property
    def holds_host(self) -> bool:
        return self._costs.host_computes and self._stretch is not None

    def launch(self) -> None:
        queued_s, self._queued_s = self._queued_s, 0.0
        if self._stretch is None and (plan := self._scheduler.plan()):
            shape, steps = StepShape.of(plan), self._uneventful_steps(plan)
            midway = shape._replace(decode_context=shape.decode_context + shape.decodes * (steps // 2))
            step_s = self._times.seconds(midway, queued_s if shape.decodes else 0.0)
            self._stretch = _Stretch(plan, shape, self._timeline.now, step_s, steps)
            self._schedule_end(self._stretch)

    def interrupt(self) -> None:
        """The scheduler has something new, so it must plan again when the step under way ends."""
        if stretch := self._stretch:
            steps = int((self._timeline.now - stretch.began) / stretch.step_s) + 1
            if steps < stretch.steps:
                stretch.steps = steps
                self._schedule_end(stretch)

    def _uneventful_steps(self, plan: Plan) -> int:
        """How many steps can run before a sequence ends. It takes their blocks now."""
        if not plan.is_decode:
            return 1
        cache = self._scheduler.cache
        steps = min(_LONGEST_STRETCH, *(chunk.sequence.end - len(chunk.sequence.tokens) for chunk in plan.chunks))
        needed = len(plan.chunks) * cache.spec.blocks_for(steps)
        if any(pool.available < needed for pool in cache.pools.values()):
            return 1
        for chunk in plan.chunks:
            cache.extend(chunk.sequence.table, chunk.start + steps)
        return steps

    def _schedule_end(self, stretch: _Stretch) -> None:
        self._timeline.at(stretch.began + stretch.steps * stretch.step_s, lambda: self._end(stretch))

    def _end(self, stretch: _Stretch) -> None:
        if stretch is not self._stretch:
            return  # it was cut short, and has ended already
        self._stretch, plan, steps = None, stretch.plan, stretch.steps
        self.meter.record(stretch.shape, stretch.step_s, steps)
        samples = [Sample(chunk.sequence.tokens[-1:] * steps) for chunk in plan.chunks if chunk.samples]
        self._scheduler.commit(plan, Outcome(samples, []))
        self._queued_s = stretch.step_s if self._costs.runs_ahead and plan.is_decode else 0.0
        self._on_steps([stretch.began + step * stretch.step_s for step in range(1, steps + 1)])
