"""Moves workers between the roles as the load changes."""

import math
from collections import defaultdict, deque

from baton import messages as m
from baton.config.schema import PlannerConfig, Role
from baton.router.admin import Admin
from baton.router.demand import Demand
from baton.router.generation import Move, Planning
from baton.router.members import Member, Members

_BUSY = 0.7  # a role that is less loaded than this needs no help
_GAIN = 0.9  # a move must leave its donors at most this share of the load that their takers have now
_PATIENCE = 0.3  # windows for which a move must have been right
_REVERSAL = 3  # windows from a move until one the other way
_HASTE = 1 / 3  # what is left of those two while a role is over 100% loaded
# For each place that is left. Above 1, some streams pause; but prompts that overflow to decode workers keep their
# batches full, so waiting for a free place for each could take minutes.
_MOST_STREAMS = 1.5
# Decode workers can take a burst of prompts, but prefill workers can take no streams. So only a lasting swing towards
# prompts is worth following, and after a brief one the planner waits to see whether the next lasts.
_BRIEF, _WARY = 6, 30  # windows: the length of a brief swing, and for how long one is remembered


class Planner:
    """Of several routers, the one with the lowest tag plans. Workers report the tags of those that they have."""

    def __init__(self, settings: PlannerConfig, members: Members, demand: Demand, admin: Admin, tag: int) -> None:
        self._settings = settings
        self._members, self._demand, self._admin, self._tag = members, demand, admin, tag
        self._moves: deque[Move] = deque(maxlen=16)
        self._wanted: tuple[Role, float] | None = None  # the role that has needed a worker, and since when
        self._grew_at: dict[Role, float] = {"prefill": -math.inf, "decode": -math.inf}
        self._roles: dict[Member, Role] = {}
        self._swung_at = -math.inf  # when the latest run of its moves to prefill began
        self._wary_until = -math.inf

    def describe(self) -> Planning:
        return Planning(enabled=self._settings.enabled, demand=dict(self._demand.workers), moves=list(self._moves))

    def tick(self, now: float) -> None:
        if not self._settings.enabled:
            return
        members, window_s = self._members.by_link.values(), self._settings.window_s
        for member in members:  # whoever ordered it, so that the planner does not undo an administrator's at once
            if self._roles.get(member, member.role) != member.role:
                self._grew_at[member.role], self._wanted = now, None
        self._roles = {member: member.role for member in members}
        leads = self._tag == min((tag for member in members for tag in member.status.newest), default=None)
        choice = self._choose() if leads and not any(member.ordered_role for member in members) else None
        if not choice:
            self._wanted = None
            return
        ranks, move = choice
        if not self._wanted or self._wanted[0] != move.role:
            self._wanted = move.role, now
        is_overloaded = self._demand.workers[move.role] > len(self._members.serving(move.role))
        haste = _HASTE if is_overloaded else 1
        patience = _BRIEF if move.role == "prefill" and now < self._wary_until else _PATIENCE * haste
        may_reverse_at = self._grew_at[ranks[0].role] + _REVERSAL * haste * window_s
        if now >= max(self._wanted[1] + patience * window_s, may_reverse_at):
            self._note_swing(move.role, now)
            self._moves.appendleft(move)
            self._admin.order_role(ranks, move.role, move.reason)

    def _note_swing(self, role: Role, now: float) -> None:
        if self._moves and self._moves[0].role == role:
            return
        if role == "prefill":
            self._swung_at, self._wary_until = now, -math.inf
        elif now < self._swung_at + _BRIEF * self._settings.window_s:
            self._wary_until = now + _WARY * self._settings.window_s

    def _choose(self) -> tuple[list[Member], Move] | None:
        demand = self._demand.workers
        serving = {role: self._members.serving(role) for role in demand}
        counts = {role: len(serving[role]) for role in demand}
        # The last prefill worker may restart as a decode worker. Prompts would then never show a demand for another.
        moved = [each for each in serving["decode"] if each.has_moved]
        if not counts["prefill"] and (ranks := self._least_busy(moved)):
            return ranks, Move(worker=m.worker_of(ranks[0].id), role="prefill", reason="no prefill worker is left")
        loads = {role: demand[role] / max(1, counts[role]) for role in demand}
        taker, donor = sorted(loads, key=loads.__getitem__, reverse=True)
        if loads[taker] < _BUSY or not (ranks := self._least_busy(serving[donor])) or counts[donor] <= len(ranks):
            return None
        if (after := demand[donor] / (counts[donor] - len(ranks))) > _GAIN * loads[taker]:
            return None
        if donor == "decode" and not self._has_places_without(ranks):
            return None
        reason = f"{taker} workers are {loads[taker]:.0%} loaded, and {donor} workers will be {after:.0%} without it"
        return ranks, Move(worker=m.worker_of(ranks[0].id), role=taker, reason=reason)

    def _has_places_without(self, ranks: list[Member]) -> bool:
        decoders = self._members.serving("decode")
        streams = sum(each.load - each.status.filling for each in decoders)
        return streams <= _MOST_STREAMS * sum(each.info.max_running for each in decoders if each not in ranks)

    def _least_busy(self, members: list[Member]) -> list[Member]:
        workers: defaultdict[str, list[Member]] = defaultdict(list)
        for member in members:
            workers[m.worker_of(member.id)].append(member)
        by_load = sorted(workers.values(), key=lambda ranks: sum(each.load for each in ranks))
        return next((ranks for ranks in by_load if not self._admin.objection(ranks)), [])
