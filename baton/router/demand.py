"""How many workers' worth of each kind of work the cluster has. It follows from workers' reports, so routers agree."""

import math

from baton.config.schema import Role
from baton.router.members import Member, Members

_OVERFLOW_FROM, _OVERFLOW_TO = 0.6, 0.9  # of the prefill workers' time
_FULL_BATCH = 0.75  # of its places; the rest may be reserved for hand-offs
_LONG_BACKLOG = 0.05  # windows
_SPEED_UP = 4  # of the averages that need less smoothing


class Demand:
    """Prefill demand is the time spent on prompts, and a backlog's share. Decode demand is how full the batches are.

    Decode workers take short prompts by choice, and long ones when prefill workers are behind. So their time on prompts
    counts as their own demand while prefill workers have time to spare, and as prefill demand once those have none.
    Both are moving averages.
    """

    def __init__(self, members: Members, window_s: float) -> None:
        self.workers: dict[Role, float] = {"prefill": 0.0, "decode": 0.0}
        self._members = members
        self._window_s = window_s
        self._prompt_s: dict[Member, float] = {}
        self._prefill_busy = 0.0
        self._measured_at = math.inf

    def measure(self, now: float) -> None:
        prefills, decodes = self._members.of_role("prefill"), self._members.of_role("decode")
        before, seconds, self._measured_at = self._prompt_s, now - self._measured_at, now
        self._prompt_s = {each: each.status.prompt_s for each in prefills + decodes if each.status.newest}
        if seconds <= 0:
            return
        remote, local = (
            sum(each.status.prompt_s - before[each] for each in members if each in before) / seconds
            for members in (prefills, decodes)
        )
        weight = 1 - math.exp(-seconds / self._window_s)
        self._prefill_busy += weight * (remote / max(1, len(prefills)) - self._prefill_busy)
        overflow = local * min(1, max(0, (self._prefill_busy - _OVERFLOW_FROM) / (_OVERFLOW_TO - _OVERFLOW_FROM)))
        backlog = sum(map(_backlog_s, prefills)) / self._window_s
        prefill = remote + overflow + backlog
        # Prompts slow the streams beside them, which then stay longer. Without those, the batches would be emptier.
        unslowed = 1 - min(1, local / max(1, len(decodes)))
        decode = sum(map(_fullness, decodes)) * unslowed + local - overflow
        # A count of streams already sums the arrivals over a reply's length, and so does a long backlog over its own.
        quick = 1 - (1 - weight) ** _SPEED_UP
        is_behind = backlog > _LONG_BACKLOG * len(prefills) and prefill > self.workers["prefill"]
        self.workers["prefill"] += (quick if is_behind else weight) * (prefill - self.workers["prefill"])
        self.workers["decode"] += quick * (decode - self.workers["decode"])


def _backlog_s(prefill: Member) -> float:
    status = prefill.status
    return status.queued_tokens * status.pace.token_s if status.pace else 0.0


def _fullness(decode: Member) -> float:
    """Of its batch or its pool, whichever is fuller. Requests that wait for a place take it past 1."""
    status, places = decode.status, decode.info.max_running
    requests = status.waiting + status.running
    streams = requests - status.filling  # the others wait for a prefill worker, unless the batch is full
    return max((requests if streams >= _FULL_BATCH * places else streams) / places, status.cache_usage)
