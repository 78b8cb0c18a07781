"""One router or worker on Ray, from its placement group to its end."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.cluster.on_ray.placement import Kind, Node
from baton.cluster.on_ray.process_actor import DesiredState, ProcessActor, Report

_PLACEMENT_TIMEOUT_S = 120
_STOP_GRACE_S = 10
_NODE_SHARE = 0.001  # asking for a little of the resource `node:ADDRESS` pins a bundle to that node


class Member:
    """A router or a worker. A worker that spans nodes has an actor on each, and ends when any of them does."""

    def __init__(self, kind: Kind, nodes: list[Node], resources: dict[str, int]) -> None:
        self.kind, self.node_ids, self.addresses = kind, {node.id for node in nodes}, [node.address for node in nodes]
        self.has_served = False
        self.exit_reason = ""
        self._started = time.monotonic()
        self._stop_by: float | None = None
        bundles = [{**resources, f"node:{address}": _NODE_SHARE} for address in self.addresses]
        self._group = ray.util.placement_group(bundles, strategy="STRICT_SPREAD")
        self._parts = [
            _Part(
                ray.remote(ProcessActor)
                .options(
                    num_cpus=resources.get("CPU", 0),
                    num_gpus=resources.get("GPU", 0),
                    scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, node),
                )
                .remote(kind, self.addresses, node),
                label=f"{address}: " if len(nodes) > 1 else "",
            )
            for node, address in enumerate(self.addresses)
        ]

    def __str__(self) -> str:
        return f"the {'router' if self.kind == 'router' else f'{self.kind} worker'} on {' and '.join(self.addresses)}"

    @property
    def report(self) -> Report | None:
        """The latest report from the member's first node."""
        return self._parts[0].report

    @property
    def last_lines(self) -> list[str]:
        """Every node's last log lines: the first process to exit may only have lost its link to the failed one."""
        return [part.label + line for part in self._parts if part.report for line in part.report.last_lines]

    @property
    def is_leaving(self) -> bool:
        return self._stop_by is not None

    def drain(self, drain_s: float) -> None:
        self._stop_by = self._stop_by or time.monotonic() + drain_s + _STOP_GRACE_S

    def poll(self, desired: DesiredState) -> None:
        """Never waits, so that a silent node holds up no other. Sets `exit_reason` once the member has ended."""
        for part in self._parts:
            part.collect()
        ended = [part.exit_reason for part in self._parts if part.exit_reason]
        if ended and (not self.is_leaving or len(ended) == len(self._parts)):
            self.exit_reason = ended[0]
        now, has_started = time.monotonic(), all(part.report for part in self._parts)
        if not has_started and now > self._started + _PLACEMENT_TIMEOUT_S:
            self.exit_reason = f"was not started by Ray within {_PLACEMENT_TIMEOUT_S} s"
        if self._stop_by and (now > self._stop_by or not has_started):
            self.exit_reason = "was stopped"
        if not self.exit_reason:
            # The first node chooses the port, so the others wait for its report.
            for part in self._parts if self.report else self._parts[:1]:
                part.ask(replace(desired, rank_port=self.report.rank_port if self.report else 0, stop=self.is_leaving))

    def release(self) -> None:
        for part in self._parts:
            part.release()
        ray.util.remove_placement_group(self._group)


class _Part:
    """One node's `ProcessActor`, with at most one call to it under way."""

    def __init__(self, actor: Any, label: str) -> None:
        self.label = label
        self.report: Report | None = None
        self.exit_reason = ""
        self._actor = actor
        self._call: asyncio.Future[Report] | None = None

    def ask(self, desired: DesiredState) -> None:
        if not self._call and not self.exit_reason:
            self._call = asyncio.ensure_future(self._actor.poll.remote(desired))

    def collect(self) -> None:
        if self._call and self._call.done():
            call, self._call = self._call, None
            try:
                with suppress(ActorUnavailableError):  # Ray has yet to decide whether it is dead
                    self.report = call.result()
                    self.exit_reason = self.report.exit_reason
            except RayError as error:
                self.exit_reason = f"lost its Ray actor: {str(error).strip().splitlines()[-1].strip()}"

    def release(self) -> None:
        if self._call:
            self._call.cancel()
        ray.kill(self._actor)
