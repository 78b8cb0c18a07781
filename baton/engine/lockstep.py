"""Attention DP: each rank schedules its own requests, but all take every step together, since they share experts."""

import time
from collections import deque
from collections.abc import Callable

from msgspec import Struct

from baton.engine.engine import Engine, StepRunner
from baton.engine.scheduler.buckets import Needs
from baton.engine.scheduler.plan import Plan
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.speculation.draft_budget import DraftBudget

_IDLE = Plan([], [], 0, [], [], Needs())


class Proposal(Struct, tag=True, array_like=True):
    """What one rank has planned for the next step."""

    rank: int
    needs: Needs
    width: int | None  # the drafts that it would like; None if its streams have no room for any


class LockstepEngine(Engine):
    """A rank with work proposes a step, and the others answer. All then pad their own to the most that any needs.

    That is a step's only wait between hosts.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: StepRunner,
        draft_budget: DraftBudget,
        rank: int,
        ranks: int,
        tell: Callable[[Proposal], None],
        *,
        overlap: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(scheduler, runner, draft_budget, overlap=overlap, clock=clock)
        self._rank = rank
        self._tell = tell
        self._proposals: list[deque[Proposal]] = [deque() for _ in range(ranks)]

    @property
    def is_awaited(self) -> bool:
        return bool(self._proposals[self._rank])

    def hear(self, proposal: Proposal) -> None:
        self._proposals[proposal.rank].append(proposal)

    def _launch_next(self) -> bool:
        if not self._proposals[self._rank]:
            # With room for the most drafts, the plan can take any width that is agreed.
            self._planned = self.scheduler.plan(self.draft_budget.widest)
            if self._planned or any(self._proposals):
                own = self._planned or _IDLE
                proposal = Proposal(self._rank, own.needs, self._width() if own.width else None)
                self.hear(proposal)
                self._tell(proposal)
        if not all(self._proposals):
            return False
        proposals = [each[0] for each in self._proposals]
        needs = Needs(*map(max, zip(*(each.needs for each in proposals), strict=True)))
        width = max(proposals, key=lambda each: each.needs.streams).width or 0
        if any(each.needs.streams and each.width is None for each in proposals):
            width = 0
        plan = (self._planned or _IDLE)._replace(needs=needs, width=width)
        if self._would_block(plan):
            return False
        for each in self._proposals:
            each.popleft()
        self._note_siblings([each.needs.streams for each in proposals if each.rank != self._rank])
        self._launch(plan)
        self._planned = None
        return True

    def _note_siblings(self, streams: list[int]) -> None:
        """The next step will be padded for the busiest rank's streams, which may be one more by then."""
        scheduler, most = self.scheduler, max(streams, default=0)
        scheduler.sibling_streams = sum(streams)
        padded = next((count for count in scheduler.buckets.stream_counts if count > most), most) if most else 0
        scheduler.budget.kept_for_streams = padded * (1 + self.draft_budget.widest)
