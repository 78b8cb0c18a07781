"""The Ray actor that keeps a cluster as its file describes it. Everything that it starts ends with it."""

import asyncio
import sys
import time
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import Any

import ray
from ray._private.state import available_resources_per_node

from baton.cluster.on_ray.member import Member
from baton.cluster.on_ray.placement import KINDS, Kind, Node, ResourceNeeds, check_change
from baton.cluster.on_ray.process_actor import DesiredState
from baton.config.schema import Config
from baton.messages import worker_of

HEAD = "node:__internal_head__"
_TICK_S = 0.25
_MAX_RESTART_DELAY_S = 30


@dataclass
class Progress:
    is_complete: bool
    states: list[str]  # a line for each router and worker
    urls: list[str]
    failure: str  # a broken link, or the latest start that failed since the file was applied


def list_nodes() -> list[Node]:
    """The live nodes, each with its free resources."""
    free = available_resources_per_node()
    return [
        Node(node["NodeID"], node["NodeManagerAddress"], HEAD in node["Resources"], free.get(node["NodeID"], {}))
        for node in ray.nodes()
        if node["Alive"]
    ]


def demand_of(config: Config) -> ResourceNeeds:
    return ResourceNeeds(config, has_gpus="GPU" in ray.cluster_resources())


def _most_expendable(members: list[Member]) -> Member:
    """The member to stop first: one that is not serving yet, or else the newest on the most crowded nodes."""
    crowding = Counter(node for member in members for node in member.node_ids)
    return max(reversed(members), key=lambda each: (not each.has_served, sum(crowding[node] for node in each.node_ids)))


class Supervisor:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._demand = demand_of(config)
        self._members: list[Member] = []
        self._failure = ""
        self._failed_starts: Counter[Kind] = Counter()
        self._start_after: dict[Kind, float] = dict.fromkeys(KINDS, 0)
        self._broken_since: dict[tuple[Member, str], float] = {}
        self._has_started = self._is_closing = False
        self._loop = asyncio.get_event_loop().create_task(self._run())

    async def apply(self, config: Config) -> None:
        check_change(self._config, config)
        demand = ResourceNeeds(config, has_gpus="GPU" in self._demand.resources["decode"])
        demand.check(self._nodes())
        self._config, self._demand, self._failure = config, demand, ""
        self._start_after = dict.fromkeys(KINDS, 0)

    async def progress(self) -> Progress:
        if self._loop.done():
            self._loop.result()  # re-raises the exception that ended the loop
        states = {member: self._state(member) for member in self._members}
        counts = Counter(member.kind for member in self._members)
        unplaced = [kind for kind in KINDS if counts[kind] < self._demand.counts[kind]]
        routers = [router.report for router in self._staying("router") if router.report]
        return Progress(
            is_complete=self._are_all_ready() and all(report.is_released for report in routers),
            states=[f"{member}: {state}" for member, state in states.items()]
            + [f"waiting for room for a {kind}" for kind in unplaced],
            urls=[report.url for report in routers],
            failure=self._failure or self._broken_link(),
        )

    async def drain(self) -> None:
        """Routers go first, while the workers that their requests need are still kept alive."""
        self._is_closing = True
        for router in self._staying("router"):
            router.drain(self._config.router.drain_s)
        while any(member.kind == "router" for member in self._members) and not self._loop.done():
            await asyncio.sleep(_TICK_S)
        self._loop.cancel()
        for member in self._members:
            member.release()

    async def _run(self) -> None:
        while True:
            self._poll({node["NodeID"] for node in ray.nodes() if node["Alive"]})
            self._scale()
            await asyncio.sleep(_TICK_S)

    def _poll(self, live_nodes: set[str]) -> None:
        routers = [router.addresses[0] for router in self._staying("router")]
        self._has_started = self._has_started or self._are_all_ready()
        for member in list(self._members):
            member.poll(DesiredState(self._config, routers, self._has_started))
            if not member.node_ids <= live_nodes:
                self._remove(member, "lost a node")
            elif member.exit_reason:
                self._remove(member, member.exit_reason)
                if not member.has_served and not member.is_leaving:
                    self._on_failed_start(member)
            elif not member.has_served and self._state(member) == "ready":
                member.has_served = True
                self._failed_starts[member.kind] = 0

    def _are_all_ready(self) -> bool:
        counts = Counter(member.kind for member in self._members)
        return counts == Counter(self._demand.counts) and all(self._state(each) == "ready" for each in self._members)

    def _remove(self, member: Member, exit_reason: str) -> None:
        print(f"{member} {exit_reason}", file=sys.stderr, flush=True)
        self._members.remove(member)
        member.release()

    def _on_failed_start(self, member: Member) -> None:
        self._failure = "\n  ".join([f"{member} {member.exit_reason} while starting", *member.last_lines])
        self._start_after[member.kind] = time.monotonic() + min(
            2 ** self._failed_starts[member.kind], _MAX_RESTART_DELAY_S
        )
        self._failed_starts[member.kind] += 1

    def _scale(self) -> None:
        missing: Counter[Kind] = Counter()
        for kind in KINDS:
            staying, wanted = self._staying(kind), self._demand.counts[kind]
            if len(staying) > wanted:
                _most_expendable(staying).drain(self._config.router.drain_s)
            elif time.monotonic() >= self._start_after[kind] and not (kind == "router" and self._is_closing):
                missing[kind] = wanted - len(staying)
        if missing.total():
            for kind, nodes in self._demand.place(missing, self._nodes()):
                self._members.append(Member(kind, nodes, self._demand.resources[kind]))

    def _staying(self, kind: Kind) -> list[Member]:
        return [member for member in self._members if member.kind == kind and not member.is_leaving]

    def _nodes(self) -> list[Node]:
        nodes = list_nodes()
        totals = {node["NodeID"]: node["Resources"] for node in ray.nodes()}
        for node in nodes:
            node.tenants.update(member.kind for member in self._members if node.id in member.node_ids)
            for name in ("CPU", "GPU"):
                held = self._demand.held(name, node)
                # Ray's count of what is free lags behind our own placements.
                node.room[name] = min(node.room.get(name, 0) + held, totals[node.id].get(name, 0))
        return nodes

    def _state(self, member: Member) -> str:
        if member.is_leaving:
            return "draining"
        if member.kind == "router":
            return "ready" if member.report and member.report.workers is not None else "starting"
        listings = self._listings(member)
        if not any(listings):
            return "starting"
        for caches in listings:
            for listed in caches:
                if listed["state"] != "ready":
                    return str(listed.get("loading") or listed["state"])
            if len(caches) < self._config.worker(member.kind).caches:
                return "joining the routers"
            if member.kind == "decode" and not all(map(self._has_links, caches)):
                return "measuring its links"
        return "ready"

    def _listings(self, worker: Member) -> list[list[dict[str, Any]]]:
        """What each router says of this worker's caches."""
        first_rank = worker.report and (worker.report.host, worker.report.pid)
        lists = [(router.report and router.report.workers) or [] for router in self._staying("router")]
        stems = {worker_of(each["id"]) for each in chain(*lists) if (each["host"], each["pid"]) == first_rank}
        return [[each for each in listed if worker_of(each["id"]) in stems] for listed in lists]

    def _has_links(self, listed: dict[str, Any]) -> bool:
        return sum(map(bool, listed["links"].values())) >= len(self._staying("prefill")) * self._config.prefill.caches

    def _broken_link(self) -> str:
        """Names a link that stays broken. Losing a prefill worker breaks its links briefly, which does not count."""
        decoders = [(each, listed) for each in self._staying("decode") for listed in chain(*self._listings(each))]
        broken = {(each, peer) for each, listed in decoders for peer, speed in listed["links"].items() if not speed}
        now = time.monotonic()
        self._broken_since = {link: self._broken_since.get(link, now) for link in broken}
        for (worker, peer), since in self._broken_since.items():
            if now - since > 2 * self._config.transfer.timeout_s:
                return f"{worker} cannot read from {peer}, or is slower at it than transfer.min_gb_per_s"
        return ""
