"""A real worker, on a device whose steps take what `baton measure` found."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from baton import messages as m
from baton.bench.simulation.costs import Costs, StepTimes
from baton.bench.simulation.process import WorkerProcess
from baton.bench.simulation.timed_runner import TimedRunner
from baton.bench.simulation.timed_tier import Medium, TimedTier
from baton.bench.simulation.timed_transfer import TimedStaging, TimedTransport
from baton.bench.simulation.timeline import Timeline
from baton.cache.manager import CacheManager
from baton.config.schema import Config, Role
from baton.engine.engine import Engine
from baton.engine.lockstep import LockstepEngine, Proposal
from baton.engine.scheduler.buckets import Buckets
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.speculation.draft_budget import DraftBudget
from baton.roles import BEHAVIOURS
from baton.worker.tiers import Stores
from baton.worker.worker import ServedModel, Worker

_MODEL = ServedModel({}, 2**31, lambda sampling: Future())
# Assumed: a rank's share of a machine with eight GPUs and 2 TB, and the speed of copying from it and verifying.
_HOST_GB, _HOST_BYTES_PER_S = 64, 10e9
_PROPOSAL_S = 2e-4  # assumed, from one rank to the others
_ROUNDING_S = 1e-9  # between the engine's clock and the timeline's


class Hardware(NamedTuple):
    costs: Costs
    times: StepTimes
    link_bytes_per_s: float
    acceptance: float
    disk_bytes_per_s: float


class TimedWorker(WorkerProcess):
    def __init__(
        self,
        timeline: Timeline,
        hardware: Hardware,
        config: Config,
        role: Role,
        name: str,
        rank: int,
        disk: Medium | None,
    ) -> None:
        """Under attention DP it is one `rank` of the worker, and must then be given its `siblings`."""
        super().__init__(timeline)
        costs = hardware.costs
        self.siblings: list[TimedWorker] = []
        self.runner = TimedRunner(self, hardware.times, hardware.acceptance, host_computes=costs.host_computes)
        engine = _build_engine(costs, config, role, self.runner, rank, self._tell)
        staging = TimedStaging(costs.cache_spec, config.transfer, self.runner)
        transport = TimedTransport(self, staging, hardware.link_bytes_per_s)
        identity = m.Identity(f"{name}.{rank}" if costs.attention_dp else name, role, "simulated", 0)
        host_gb = _HOST_GB * costs.ranks if config.cache.host_gb is None else config.cache.host_gb
        host_gb /= config.worker(role).caches
        host, spec = Medium(identity.id, int(host_gb * 1e9), _HOST_BYTES_PER_S), costs.cache_spec
        stores = Stores(
            TimedTier("host", spec, host, self) if host_gb else None,
            TimedTier("disk", spec, disk, self) if disk else None,
        )
        self.worker = Worker(identity, BEHAVIOURS, config, _MODEL, engine, staging, transport, stores, self.clock)
        self.routers.greet(self.worker.introduction)
        self._alarm = math.inf

    def turn(self) -> None:
        self.runner.stop_repeating()
        super().turn()
        self._set_alarm()

    def _tell(self, proposal: Proposal) -> None:
        for sibling in self.siblings:
            self.timeline.at(self.clock() + _PROPOSAL_S, partial(sibling._hear, proposal))

    def _hear(self, proposal: Proposal) -> None:
        assert isinstance(self.worker.engine, LockstepEngine)
        self.worker.engine.hear(proposal)
        self.wake()

    def _set_alarm(self) -> None:
        if (due := self.runner.next_end) is None:
            return
        plan_at = self.worker.engine.plan_at + self.runner.skipped_s + _ROUNDING_S
        if self.worker.engine.overlap and self.clock() + 2 * _ROUNDING_S < plan_at:
            due = min(due, plan_at)
        if due != self._alarm:
            self._alarm = due
            self.timeline.at(due, self._on_alarm)

    def _on_alarm(self) -> None:
        if self.timeline.now == self._alarm:  # otherwise it has been moved since
            self._alarm = math.inf
            super().turn()
            if not self.siblings:
                self.runner.start_repeating(self.worker.engine)
            self._set_alarm()


def _build_engine(
    costs: Costs, config: Config, role: Role, runner: TimedRunner, rank: int, tell: Callable[[Proposal], None]
) -> Engine:
    settings, spec, counts = config.worker(role), costs.cache_spec, dict(costs.block_counts)
    for group in spec.groups:
        if settings.cache_tokens and group.retention == "history":
            counts[group.name] = min(counts[group.name], 1 + spec.blocks_for(settings.cache_tokens))
    max_running, step_tokens = settings.max_running or costs.max_running, settings.step_tokens or costs.step_tokens
    drafts = min(costs.drafts, config.speculation.drafts(costs.drafts))
    generates = role == "decode" or not config.why_roles_are_fixed()
    draft_budget = DraftBudget(drafts if generates else 0, config.speculation.shorten)
    buckets = Buckets(costs.max_length, draft_budget.widest)
    if costs.graphs:
        buckets.add_for_prompts(spec, max_running, step_tokens)
        if generates:
            buckets.add_for_streams(max_running)
    cache, reach = CacheManager(spec, counts), drafts and costs.draft_reach
    scheduler = Scheduler(cache, max_running, step_tokens, costs.max_length, reach, buckets)
    overlap = settings.overlap and costs.runs_ahead
    if costs.attention_dp:
        place = rank, costs.ranks, tell
        return LockstepEngine(scheduler, runner, draft_budget, *place, overlap=overlap, clock=runner.engine_clock)
    return Engine(scheduler, runner, draft_budget, overlap=overlap, clock=runner.engine_clock)
