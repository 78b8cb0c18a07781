"""Chooses nodes for each router and worker.

Capacity is checked here, because Ray waits for ever for resources that it lacks.
"""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from baton.config.keys import KEYS, flatten
from baton.config.schema import Config, WorkerConfig
from baton.errors import ConfigError

Kind = Literal["router", "prefill", "decode"]
KINDS: tuple[Kind, ...] = ("router", "decode", "prefill")  # in the order in which scarce room goes to them
RESOURCES = ("GPU", "CPU", "memory")  # by Ray's names, the scarcest first
_LIVE_KEYS = (
    "ray.routers",
    "ray.address",
    "ray.max_workers",
    "ray.scale_down_s",
    "prefill.workers",
    "decode.workers",
    "policy.",
)


@dataclass
class Node:
    id: str
    address: str
    is_head: bool
    room: dict[str, float]  # the resources that this cluster may use on the node, including those it already uses
    # Routers and workers here; a worker counts on each node that it spans.
    tenants: Counter[Kind] = field(default_factory=Counter)


class Placement(NamedTuple):
    kind: Kind
    nodes: list[Node]


class ResourceNeeds:
    """What a file of settings asks of Ray."""

    def __init__(self, config: Config, has_gpus: bool) -> None:
        self.counts: dict[Kind, int] = {
            "router": config.ray.routers,
            "decode": config.decode.workers,
            "prefill": config.prefill.workers,
        }
        self.spans: dict[Kind, int] = {"router": 1, "decode": config.decode.nodes, "prefill": config.prefill.nodes}
        memory = {"memory": int(config.cache.host_gb * 1e9)} if config.cache.host_gb else {}
        uses_gpus = config.model.device == "cuda" or (config.model.device == "auto" and has_gpus)

        def on_each_node(worker: WorkerConfig) -> dict[str, int]:
            ranks = worker.ranks_per_node
            return {"CPU": ranks * (worker.threads or 1)} | ({"GPU": ranks} if uses_gpus else {}) | memory

        self.resources: dict[Kind, dict[str, int]] = {
            "router": {},
            "decode": on_each_node(config.decode),
            "prefill": on_each_node(config.prefill),
        }

    def place(self, missing: Counter[Kind], nodes: list[Node]) -> list[Placement]:
        """Spreads each kind over the nodes, so that losing one costs little.

        Packs them instead if more fit that way.
        """
        attempts = (self._attempt(missing, deepcopy(nodes), packing) for packing in (False, True))
        return max(attempts, key=lambda placed: [sum(each.kind == kind for each in placed) for kind in KINDS])

    def check(self, nodes: list[Node]) -> None:
        """Raises unless everything fits, beside the tenants that the nodes have."""
        present = Counter({kind: sum(node.tenants[kind] for node in nodes) // self.spans[kind] for kind in KINDS})
        for kind in (present - Counter(self.counts)).elements():
            for node in sorted(nodes, key=lambda node: -node.tenants[kind])[: self.spans[kind]]:
                node.tenants[kind] -= 1
        missing = Counter(self.counts) - present
        if homeless := missing - Counter(kind for kind, _ in self.place(missing, nodes)):
            raise ConfigError(f"Ray lacks room: {'; '.join(self._shortages(nodes, homeless))}")

    def held(self, resource: str, node: Node) -> int:
        return sum(count * self.resources[kind].get(resource, 0) for kind, count in node.tenants.items())

    def _attempt(self, missing: Counter[Kind], nodes: list[Node], packing: bool) -> list[Placement]:
        """Packing takes the largest workers first, and the nodes that could hold the most of them."""

        def size(kind: Kind) -> list[int]:
            return [self.resources[kind].get(name, 0) for name in RESOURCES]

        def preference(node: Node) -> tuple[int, bool, int, str]:
            crowding = -self._vacancies(kind, node) if packing else node.tenants[kind]
            # Prefer the head node for a router: it then lives as long as Ray itself.
            return crowding, kind == "router" and not node.is_head, node.tenants.total(), node.address

        placements = []
        for kind in sorted(KINDS, key=size, reverse=True) if packing else KINDS:
            for _ in range(missing[kind]):
                chosen = sorted((node for node in nodes if self._vacancies(kind, node)), key=preference)
                if len(chosen) < self.spans[kind]:
                    break
                placements.append(Placement(kind, chosen[: self.spans[kind]]))
                for node in placements[-1].nodes:
                    node.tenants[kind] += 1
        return placements

    def _shortages(self, nodes: list[Node], homeless: Counter[Kind]) -> list[str]:
        shortages = []
        for name in RESOURCES:
            needed = sum(self.counts[kind] * self.spans[kind] * self.resources[kind].get(name, 0) for kind in KINDS)
            if needed > (room := sum(node.room.get(name, 0) for node in nodes)):
                shortages.append(
                    f"the workers need {_described(name, needed)}, and Ray has {_count(name, room)} for them"
                )
        has_enough_in_all = not shortages
        for kind in ("decode", "prefill"):
            span = self.spans[kind]
            if homeless[kind] and span > len(nodes):
                shortages.append(f"a {kind} worker spans {span} nodes, and Ray has {len(nodes)}")
            elif homeless[kind] and has_enough_in_all:
                each = " and ".join(_described(name, amount) for name, amount in self.resources[kind].items())
                lack = "no node has" if span == 1 else f"no {span} nodes each have"
                shortages.append(f"{lack} {each} left, for {homeless[kind]} of the {kind} workers")
        if homeless["router"]:
            shortages.append(f"{self.counts['router']} routers need a node each, and Ray has {len(nodes)}")
        return shortages

    def _vacancies(self, kind: Kind, node: Node) -> int:
        if kind == "router":
            return int(not node.tenants[kind])  # one router a node, because all routers listen on the same ports
        left = {name: node.room.get(name, 0) - self.held(name, node) for name in self.resources[kind]}
        return max(0, min(int(left[name] // amount) for name, amount in self.resources[kind].items()))


def _count(resource: str, amount: float) -> str:
    return f"{amount / 1e9:.4g}" if resource == "memory" else f"{amount:.12g}"


def _described(resource: str, amount: float) -> str:
    return f"{_count(resource, amount)} {'GB for cache.host_gb' if resource == 'memory' else resource + 's'}"


def check_settings(config: Config) -> None:
    if not config.decode.workers:
        raise ConfigError("decode.workers: at least one decode worker is needed")
    least, most = config.prefill.workers + config.decode.workers, config.ray.max_workers
    if most and most < least:
        raise ConfigError(f"ray.max_workers is {most}, below the {least} of prefill.workers and decode.workers")
    values = flatten(config)
    for key in ("router.port", "router.grpc_port", "router.worker_port"):
        if not values[key]:
            raise ConfigError(f"{key} cannot be 0 on Ray, where a router keeps its ports when it moves")
    chosen = [f"{role}.{key}" for role in ("prefill", "decode") for key in ("gpu", "node", "first_node", "rank_port")]
    for key in (*chosen, "router.addresses", "router.worker_host"):
        if values[key] != KEYS[key].default:
            raise ConfigError(f"{key} cannot be set on Ray, where `baton up` chooses it")


def check_change(running: Config, wanted: Config) -> None:
    before, after = flatten(running), flatten(wanted)
    changed = [key for key in KEYS if not key.startswith(_LIVE_KEYS) and before[key] != after[key]]
    if changed:
        raise ConfigError(
            f"{', '.join(changed)} cannot change in a running cluster, as the numbers of routers and workers and the "
            "policy can; run `baton down` first"
        )
