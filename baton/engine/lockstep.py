"""Attention DP: each rank schedules its own requests, but all take every step together, since they share experts."""

from collections import deque
from collections.abc import Callable

from msgspec import Struct

from baton.distributed.process_group import ProcessGroup
from baton.engine.engine import Engine
from baton.engine.runner.runner import Runner
from baton.engine.runner.step import PADDING, Span, span_of
from baton.engine.scheduler.plan import Plan
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.speculation.draft_budget import DraftBudget


class Proposal(Struct, tag=True, array_like=True):
    """What one rank has planned for the next step."""

    rank: int
    sequences: int = 0
    is_decode: bool = True
    width: int | None = None  # the drafts that it would like; None if it has no room for any
    has_tail: bool = False  # a token at or past its replay floor


class LockstepEngine(Engine):
    """A rank with work proposes a step, and the others answer. Each then pads its own to the same run of layers."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        throttle: DraftBudget,
        process_group: ProcessGroup,
        tell: Callable[[Proposal], None],
        *,
        overlap: bool,
    ) -> None:
        super().__init__(scheduler, runner, throttle, overlap=overlap)
        self._rank = process_group.rank
        self._tell = tell
        self._proposals: list[deque[Proposal]] = [deque() for _ in range(process_group.size)]
        self._proposed: Plan | None = None

    @property
    def busy(self) -> bool:
        return super().busy or self._proposed is not None

    @property
    def is_awaited(self) -> bool:
        return bool(self._proposals[self._rank])

    def hear(self, proposal: Proposal) -> None:
        self._proposals[proposal.rank].append(proposal)

    def _launch_next(self) -> bool:
        if not self._proposals[self._rank]:
            # With room for the most drafts, the plan can take any width that is agreed.
            self._proposed = self.scheduler.plan(self._throttle.widest)
            if self._proposed or any(self._proposals):
                self.hear(proposal := self._propose(self._proposed))
                self._tell(proposal)
        if not all(self._proposals):
            return False
        proposals, own, self._proposed = [each.popleft() for each in self._proposals], self._proposed, None
        busy = [each for each in proposals if each.sequences]
        busiest, is_decode = max(busy, key=lambda each: each.sequences), all(each.is_decode for each in busy)
        width = busiest.width if all(each.width is not None for each in busy) else 0
        plan = (own or Plan([], [], [], is_decode, 0))._replace(is_decode=is_decode, width=width or 0)
        padding = _padding(proposals[self._rank], busy, is_decode)
        if own:
            self._launch(plan, padding)
        else:
            self.runner.launch(plan, padding)
        return True

    def _propose(self, plan: Plan | None) -> Proposal:
        if plan is None:
            return Proposal(self._rank)
        has_tail = any(span_of(chunk).tail_length for chunk in plan.chunks)
        return Proposal(self._rank, len(plan.chunks), plan.is_decode, self._width() if plan.width else None, has_tail)


def _padding(own: Proposal, busy: list[Proposal], is_decode: bool) -> list[Span]:
    if is_decode:  # so that all replay the same graph
        return [PADDING] * (max(each.sequences for each in busy) - own.sequences)
    if any(each.has_tail for each in busy):
        return [] if own.has_tail else [PADDING]
    return [] if own.sequences else [PADDING._replace(replay_floor=1)]
