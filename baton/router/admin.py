"""Orders that change the cluster: a worker's role, a drain and a flush. Each returns once the workers have obeyed."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator

from baton import messages as m
from baton.config.schema import Role
from baton.errors import ConflictError, UnavailableError, UnknownWorkerError
from baton.router import metrics
from baton.router.members import Member, Members
from baton.router.request import Request
from baton.router.transfers import Send

logger = logging.getLogger(__name__)
_POLL_S = 0.005
_ANSWER_S = 60.0
_DISCOVERY_S = 15.0  # by when every worker has found a new router


class Admin:
    """Under attention DP, an order for one rank is for all of its worker's."""

    def __init__(self, members: Members, requests: dict[int, Request], send: Send, ids: Iterator[int]) -> None:
        self._members = members
        self._requests = requests
        self._send = send
        self._ids = ids
        self._knows_all_at = math.inf
        self._flushes: dict[int, dict[Member, str | None]] = {}  # by order: each worker's error, once it has answered

    async def set_role(self, worker: str, role: Role) -> list[str]:
        ranks = self._ranks_of(worker)
        if changing := [each for each in ranks if each.role != role]:
            if objection := self.objection(changing):
                raise ConflictError(f"{worker} cannot become a {role} worker: {objection}")
            self.order_role(changing, role, "an administrator asked")
            await self._until(changing, lambda each: each.ordered_role is None)
        return [each.id for each in ranks]

    async def drain(self, worker: str) -> list[str]:
        ranks = self._ranks_of(worker)
        for member in ranks:
            self._send(member.link, m.Drain())
        await self._until(ranks, lambda each: each.draining)
        return [each.id for each in ranks]

    async def flush(self) -> list[str]:
        if not (members := list(self._members.by_link.values())):
            raise UnavailableError("no worker is ready")
        order = next(self._ids)
        errors = self._flushes[order] = dict.fromkeys(members)
        try:
            for member in members:
                self._send(member.link, m.Flush(order))
            await self._until(members, lambda each: errors[each] is not None)
        finally:
            del self._flushes[order]
        if failed := [f"{member.id}: {error}" for member, error in errors.items() if error]:
            raise UnavailableError(f"the flush failed on {'; '.join(failed)}")
        return [each.id for each in members]

    def on_flushed(self, member: Member, flushed: m.Flushed) -> None:
        if flushed.order in self._flushes:
            self._flushes[flushed.order][member] = flushed.error

    def objection(self, ranks: list[Member]) -> str:
        """Why this worker cannot take the other role now, if it cannot."""
        if any(each.draining for each in ranks):
            return "it is draining"
        # A worker knows only its own settings, so those of the role that it would take have a say too.
        for each in (ranks[0], *(each for each in self._members.by_link.values() if each.role != ranks[0].role)):
            if each.info.why_role_is_fixed:
                return each.info.why_role_is_fixed
        others = [each for each in self._members.serving("decode") if each not in ranks and not each.ordered_role]
        if ranks[0].role == "prefill":
            return ""
        if not others:
            return "it is the last decode worker"
        room = max(each.max_length for each in others)
        if any(request.room_needed > room for request in self._requests.values() if request.decode in ranks):
            return "one of its requests is too long for any other decode worker"
        return ""

    def order_role(self, ranks: list[Member], role: Role, why: str) -> None:
        logger.info("moving %s to the %s role: %s", m.worker_of(ranks[0].id), role, why)
        metrics.ROLE_CHANGES.labels(role).inc()
        for member in ranks:
            member.ordered_role = role
            self._send(member.link, m.TakeRole(role, member.info.epoch))

    def keep_a_decode_worker(self, now: float) -> None:
        """If none is left, as when two routers each move one of the last two, one that started as such goes back."""
        prefills = self._members.serving("prefill")
        if self._members.serving("decode"):
            self._knows_all_at = now
            return
        if prefills:  # a router that has yet to meet a decode worker may only be new
            self._knows_all_at = min(self._knows_all_at, now + _DISCOVERY_S)
        if now < self._knows_all_at or any(each.ordered_role for each in prefills):
            return
        if moved := [each.id for each in prefills if each.has_moved]:
            ranks = [each for each in self._members.ranks_of(min(moved)) if each.role == "prefill"]
            self.order_role(ranks, "decode", "no other decode worker is left")

    def _ranks_of(self, worker: str) -> list[Member]:
        ranks = self._members.ranks_of(worker)
        if not any(worker in (each.id, m.worker_of(each.id)) for each in ranks):
            raise UnknownWorkerError(f"no ready worker has the id {worker!r}")
        return ranks

    async def _until(self, members: list[Member], has_obeyed: Callable[[Member], bool]) -> None:
        deadline = time.monotonic() + _ANSWER_S
        while waiting := [each for each in members if not has_obeyed(each)]:
            if lost := [each.id for each in waiting if self._members.by_link.get(each.link) is not each]:
                raise UnavailableError(f"{', '.join(lost)} left before answering")
            if time.monotonic() > deadline:
                late = ", ".join(each.id for each in waiting)
                raise UnavailableError(f"{late} did not finish in {_ANSWER_S:.0f} s; the order stands")
            await asyncio.sleep(_POLL_S)
