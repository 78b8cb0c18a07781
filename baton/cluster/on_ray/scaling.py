"""Decides when a cluster on Ray should gain or lose a worker."""

import math
from collections import Counter
from typing import NamedTuple

from baton.config.schema import Config, Role

_GROW_ABOVE, _SHRINK_BELOW = 0.8, 0.6  # of a role's capacity; for shrinking, of what would be left


class Change(NamedTuple):
    role: Role
    by: int
    reason: str


class Autoscaler:
    def __init__(self) -> None:
        self._spare_since: dict[Role, float] = {}

    def decide(self, config: Config, demand: dict[Role, float], workers: Counter[Role], now: float) -> Change | None:
        """`demand` is a router's, which counts each attention-DP rank. `workers` are by their present roles."""
        least, total = config.prefill.workers + config.decode.workers, workers.total()
        needed = {role: ranks / config.worker(role).caches for role, ranks in demand.items()}
        wanted = {role: max(min(1, workers[role]), math.ceil(needed[role] / _GROW_ABOVE)) for role in needed}
        is_planned = config.planner.enabled and not config.why_roles_are_fixed()
        role = max(needed, key=lambda each: needed[each] / max(1, workers[each]))
        # The planner first moves whatever the other role can spare.
        if wanted[role] > workers[role] and not (is_planned and sum(wanted.values()) <= total):
            self._spare_since.clear()
            reason = f"{role} workers are {needed[role] / max(1, workers[role]):.0%} loaded"
            return Change(role, 1, reason) if total < (config.ray.max_workers or least) else None
        floors = {role: 1 if is_planned else max(1, config.worker(role).workers) for role in needed}
        spare = [r for r in needed if workers[r] > floors[r] and needed[r] < _SHRINK_BELOW * (workers[r] - 1)]
        self._spare_since = {role: self._spare_since.get(role, now) for role in spare if total > least}
        for role, since in self._spare_since.items():
            if now - since >= config.ray.scale_down_s:
                return Change(role, -1, f"{role} workers will be {needed[role] / (workers[role] - 1):.0%} loaded")
        return None
