"""How many workers' worth of each kind of work the cluster has. It follows from workers' reports, so routers agree."""

import math

from baton.config.schema import Role
from baton.router.members import Member, Members


class Demand:
    """Prefill demand is the prompt work that arrives, in seconds a second, wherever it runs.

    Decode demand is the sum of the decode workers' batches or pools, whichever are fuller, with the streams that wait.
    Both are averaged over `window_s`.
    """

    def __init__(self, members: Members, window_s: float) -> None:
        self.workers: dict[Role, float] = {"prefill": 0.0, "decode": 0.0}
        self.on_decode = 0.0  # the part of the prefill demand that decode workers compute
        self._members = members
        self._window_s = window_s
        self._prompt_s: dict[Member, float] = {}
        self._backlog_s = 0.0
        self._measured_at: float | None = None

    def measure(self, now: float) -> None:
        members, before = list(self._members.by_link.values()), self._prompt_s
        self._prompt_s = {each: each.status.prompt_s for each in members if each.status.newest}
        seconds, self._measured_at = now - (now if self._measured_at is None else self._measured_at), now
        if seconds <= 0:
            return
        spent = {each: total - before.get(each, total) for each, total in self._prompt_s.items()}
        backlog_s = sum(map(_backlog_s, members))
        # A backlog that stays for a whole window is work that the workers were too few for.
        prefill = sum(spent.values()) / seconds + min(backlog_s, self._backlog_s) / self._window_s
        on_decode = sum(spent_s for each, spent_s in spent.items() if each.role == "decode") / seconds
        decode = sum(map(_fullness, self._members.of_role("decode")))
        weight, self._backlog_s = 1 - math.exp(-seconds / self._window_s), backlog_s
        self.workers["prefill"] += weight * (prefill - self.workers["prefill"])
        self.workers["decode"] += weight * (decode - self.workers["decode"])
        self.on_decode += weight * (on_decode - self.on_decode)


def _backlog_s(member: Member) -> float:
    status = member.status
    return status.queued_tokens * status.pace.token_s if status.pace and member.role == "prefill" else 0.0


def _fullness(decode: Member) -> float:
    status = decode.status
    return max((status.waiting + status.running - status.filling) / decode.info.max_running, status.cache_usage)
