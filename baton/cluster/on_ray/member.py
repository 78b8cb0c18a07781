"""One router or worker on Ray, from its placement group to its end."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.cluster.on_ray.keeper import Keeper, Report
from baton.cluster.on_ray.placement import Kind, Node
from baton.config.schema import Config

_PLACEMENT_TIMEOUT_S = 120
_STOP_GRACE_S = 10
_SLIVER = 0.001  # of the resource that names a node


class Member:
    def __init__(self, kind: Kind, node: Node, resources: dict[str, int]) -> None:
        self.kind, self.node_id, self.address = kind, node.id, node.address
        self.report: Report | None = None
        self.has_served = False
        self.obituary = ""
        self._started = time.monotonic()
        self._stop_by: float | None = None
        self._call: asyncio.Future[Report] | None = None
        self._group = ray.util.placement_group([{**resources, f"node:{node.address}": _SLIVER}])
        self._keeper: Any = (
            ray.remote(Keeper)
            .options(
                num_cpus=resources.get("CPU", 0),
                num_gpus=resources.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, 0),
            )
            .remote(kind, node.address)
        )

    def __str__(self) -> str:
        return f"the {'router' if self.kind == 'router' else f'{self.kind} worker'} on {self.address}"

    @property
    def is_leaving(self) -> bool:
        return self._stop_by is not None

    def drain(self, drain_s: float) -> None:
        self._stop_by = self._stop_by or time.monotonic() + drain_s + _STOP_GRACE_S

    def tend(self, config: Config, routers: list[str]) -> None:
        """Never waits, so that a silent node holds up no other. Sets `obituary` once the member has ended."""
        if self._call and self._call.done():
            call, self._call = self._call, None
            try:
                with suppress(ActorUnavailableError):  # Ray has yet to decide whether it is dead
                    self.report = call.result()
                    self.obituary = self.report.obituary
            except RayError as error:
                self.obituary = f"lost its Ray actor: {str(error).strip().splitlines()[-1].strip()}"
        now = time.monotonic()
        if not self.report and now > self._started + _PLACEMENT_TIMEOUT_S:
            self.obituary = f"was not started by Ray within {_PLACEMENT_TIMEOUT_S} s"
        if self._stop_by and (now > self._stop_by or not self.report):
            self.obituary = "was stopped"
        if not self._call and not self.obituary:
            self._call = asyncio.ensure_future(self._keeper.tend.remote(config, routers, self.is_leaving))

    def release(self) -> None:
        if self._call:
            self._call.cancel()
        ray.kill(self._keeper)
        ray.util.remove_placement_group(self._group)
