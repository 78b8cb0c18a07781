"""The Ray actor that keeps a cluster as its file describes it. Everything that it starts ends with it."""

import asyncio
import sys
import time
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

import ray
from ray._private.state import available_resources_per_node

from baton.cluster.on_ray.member import Member
from baton.cluster.on_ray.placement import KINDS, RESOURCES, Kind, Node, ResourceNeeds, check_change
from baton.cluster.on_ray.process_actor import DesiredState
from baton.cluster.on_ray.scaling import Autoscaler
from baton.config.schema import Config, Role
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
        self._autoscaler = Autoscaler()
        self._added: Counter[Kind] = Counter()  # workers beyond the file's, by the role that they started in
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
        if demand.counts != self._demand.counts or config.ray.max_workers != self._config.ray.max_workers:
            self._keep_added_workers(config, demand)
        self._config, self._demand, self._failure = config, demand, ""
        self._start_after = dict.fromkeys(KINDS, 0)

    async def progress(self) -> Progress:
        if self._loop.done():
            self._loop.result()  # re-raises the exception that ended the loop
        states = {member: self._state(member) for member in self._members}
        counts = Counter(member.kind for member in self._members)
        unplaced = [kind for kind in KINDS if counts[kind] < self._wanted[kind]]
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
            if self._config.ray.max_workers and not self._is_closing and self._are_all_ready():
                self._follow_load()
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
        return counts == self._wanted and all(self._state(each) == "ready" for each in self._members)

    def _remove(self, member: Member, exit_reason: str) -> None:
        print(f"{member} {exit_reason}", file=sys.stderr, flush=True)
        self._members.remove(member)
        if not member.is_leaving:  # there may be no room for it now; if it is needed, it is added again
            self._added -= Counter([member.kind])
        member.release()

    def _on_failed_start(self, member: Member) -> None:
        self._failure = "\n  ".join([f"{member} {member.exit_reason} while starting", *member.last_lines])
        self._start_after[member.kind] = time.monotonic() + min(
            2 ** self._failed_starts[member.kind], _MAX_RESTART_DELAY_S
        )
        self._failed_starts[member.kind] += 1

    @property
    def _wanted(self) -> Counter[Kind]:
        return Counter(self._demand.counts) + self._added

    def _keep_added_workers(self, config: Config, demand: ResourceNeeds) -> None:
        """Those that a higher minimum takes over, or a lower maximum has no place for, stop counting as added."""
        added = self._added - (Counter(demand.counts) - Counter(self._demand.counts))
        room = max(0, (config.ray.max_workers or 0) - config.prefill.workers - config.decode.workers)
        self._added = Counter(list(added.elements())[:room])

    def _follow_load(self) -> None:
        roles = {each: self._role_of(each) for each in self._workers()}
        report = self._staying("router")[0].report
        assert report and report.demand
        change = self._autoscaler.decide(self._config, report.demand, Counter(roles.values()), time.monotonic())
        if change and change.by > 0 and self._demand.place(Counter([change.role]), self._nodes()):
            print(f"adding a {change.role} worker: {change.reason}", file=sys.stderr, flush=True)
            self._added[change.role] += 1
        elif change and change.by < 0:
            candidates = [each for each, role in roles.items() if role == change.role and self._added[each.kind]]
            # If the planner has given every added worker the other role, one of those goes, and it evens that out.
            candidates = candidates or [
                each for each in roles if self._added[each.kind] and self._config.planner.enabled
            ]
            if candidates:
                spare = _most_expendable(candidates)
                print(f"stopping {spare}: {change.reason}", file=sys.stderr, flush=True)
                self._added -= Counter([spare.kind])
                spare.drain(self._config.router.drain_s)

    def _role_of(self, worker: Member) -> Role:
        """It may have changed since the worker started."""
        return next((listed["role"] for listed in chain(*self._listings(worker))), cast(Role, worker.kind))

    def _scale(self) -> None:
        missing: Counter[Kind] = Counter()
        for kind in KINDS:
            staying, wanted = self._staying(kind), self._wanted[kind]
            if len(staying) > wanted:
                _most_expendable(staying).drain(self._config.router.drain_s)
            elif time.monotonic() >= self._start_after[kind] and not (kind == "router" and self._is_closing):
                missing[kind] = wanted - len(staying)
        if missing.total():
            for kind, nodes in self._demand.place(missing, self._nodes()):
                self._members.append(Member(kind, nodes, self._demand.resources[kind]))

    def _staying(self, kind: Kind) -> list[Member]:
        return [member for member in self._members if member.kind == kind and not member.is_leaving]

    def _workers(self) -> list[Member]:
        return self._staying("prefill") + self._staying("decode")

    def _nodes(self) -> list[Node]:
        nodes = list_nodes()
        totals = {node["NodeID"]: node["Resources"] for node in ray.nodes()}
        for node in nodes:
            node.tenants.update(member.kind for member in self._members if node.id in member.node_ids)
            for name in RESOURCES:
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
            if not all(self._has_links(listed) for listed in caches if listed["role"] == "decode"):
                return "measuring its links"
        return "ready"

    def _listings(self, worker: Member) -> list[list[dict[str, Any]]]:
        """What each router says of this worker's caches."""
        first_rank = worker.report and (worker.report.host, worker.report.pid)
        lists = [(router.report and router.report.workers) or [] for router in self._staying("router")]
        stems = {worker_of(each["id"]) for each in chain(*lists) if (each["host"], each["pid"]) == first_rank}
        return [[each for each in listed if worker_of(each["id"]) in stems] for listed in lists]

    def _has_links(self, listed: dict[str, Any]) -> bool:
        others = chain(*(router.report.workers or [] for router in self._staying("router") if router.report))
        prefills = {each["id"] for each in others if (each["role"], each["state"]) == ("prefill", "ready")}
        return all(listed["links"].get(peer) for peer in prefills)

    def _broken_link(self) -> str:
        """Names a link that stays broken. Losing a prefill worker breaks its links briefly, which does not count."""
        decoders = [(each, listed) for each in self._workers() for listed in chain(*self._listings(each))]
        broken = {(each, peer) for each, listed in decoders for peer, speed in listed["links"].items() if not speed}
        now = time.monotonic()
        self._broken_since = {link: self._broken_since.get(link, now) for link in broken}
        for (worker, peer), since in self._broken_since.items():
            if now - since > 2 * self._config.transfer.timeout_s:
                return f"{worker} cannot read from {peer}, or is slower at it than transfer.min_gb_per_s"
        return ""
