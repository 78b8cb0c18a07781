"""Chooses a node for each router and worker. Ray would wait for ever for what it lacks, so the sums are done here."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from baton.config.keys import KEYS
from baton.config.schema import Config
from baton.errors import ConfigError

Kind = Literal["router", "prefill", "decode"]
KINDS: tuple[Kind, ...] = ("router", "decode", "prefill")  # in the order in which scarce room goes to them
_LIVE_KEYS = ("ray.routers", "ray.address", "prefill.workers", "decode.workers", "policy.")


@dataclass
class Node:
    id: str
    address: str
    is_head: bool
    room: dict[str, float]  # what this cluster may use there, including what it does use
    tenants: Counter[Kind] = field(default_factory=Counter)


class Demand:
    """What a file of settings asks of Ray."""

    def __init__(self, config: Config, has_gpus: bool) -> None:
        self.counts: dict[Kind, int] = {
            "router": config.ray.routers,
            "decode": config.decode.workers,
            "prefill": config.prefill.workers,
        }
        gpu = {"GPU": 1} if config.model.device == "cuda" or (config.model.device == "auto" and has_gpus) else {}
        self.resources: dict[Kind, dict[str, int]] = {
            "router": {},
            "decode": {"CPU": config.decode.threads or 1, **gpu},
            "prefill": {"CPU": config.prefill.threads or 1, **gpu},
        }

    def place(self, kind: Kind, nodes: list[Node]) -> Node | None:
        """Adds a tenant to the node with the fewest of its kind, so that losing a node loses little of any."""

        def preference(node: Node) -> tuple[int, bool, int, str]:
            # A router on the head lasts as long as Ray does.
            return node.tenants[kind], kind == "router" and not node.is_head, node.tenants.total(), node.address

        chosen = min((node for node in nodes if self._fits(kind, node)), key=preference, default=None)
        if chosen:
            chosen.tenants[kind] += 1
        return chosen

    def check(self, nodes: list[Node]) -> None:
        """Raises unless everything fits, beside the tenants that the nodes have."""
        homeless: Counter[Kind] = Counter()
        for kind in KINDS:
            for _ in range(self._tenants(kind, nodes) - self.counts[kind]):
                max(nodes, key=lambda node: node.tenants[kind]).tenants[kind] -= 1
        for kind in KINDS:
            while self._tenants(kind, nodes) < self.counts[kind] and self.place(kind, nodes):
                pass
            homeless[kind] = self.counts[kind] - self._tenants(kind, nodes)
        if homeless.total():
            raise ConfigError(f"Ray lacks room: {'; '.join(self._shortages(nodes, homeless))}")

    def _shortages(self, nodes: list[Node], homeless: Counter[Kind]) -> list[str]:
        shortages = []
        for name in ("GPU", "CPU"):
            needed = sum(self.counts[kind] * self.resources[kind].get(name, 0) for kind in KINDS)
            if needed > (room := sum(node.room.get(name, 0) for node in nodes)):
                shortages.append(f"the workers need {needed} {name}s, and Ray has {room:g} for them")
        for kind in ("decode", "prefill") if not shortages else ():
            if homeless[kind]:
                each = " and ".join(f"{amount} {name}s" for name, amount in self.resources[kind].items())
                shortages.append(f"no node has {each} left, for {homeless[kind]} of the {kind} workers")
        if homeless["router"]:
            shortages.append(f"{self.counts['router']} routers need a node each, and Ray has {len(nodes)}")
        return shortages

    def _fits(self, kind: Kind, node: Node) -> bool:
        if kind == "router":
            return not node.tenants[kind]  # all listen on the same ports
        return all(
            amount + sum(count * self.resources[other].get(name, 0) for other, count in node.tenants.items())
            <= node.room.get(name, 0)
            for name, amount in self.resources[kind].items()
        )

    @staticmethod
    def _tenants(kind: Kind, nodes: list[Node]) -> int:
        return sum(node.tenants[kind] for node in nodes)


def check_settings(config: Config) -> None:
    if not config.decode.workers:
        raise ConfigError("decode.workers: at least one decode worker is needed")
    for key in ("router.port", "router.grpc_port", "router.worker_port"):
        if not _value(config, key):
            raise ConfigError(f"{key} cannot be 0 on Ray, where a router keeps its ports when it moves")
    for key in ("prefill.gpu", "decode.gpu", "router.addresses", "router.worker_host"):
        if _value(config, key) != KEYS[key].default:
            raise ConfigError(f"{key} cannot be set on Ray, where `baton up` chooses it")


def check_change(running: Config, wanted: Config) -> None:
    changed = [key for key in KEYS if not key.startswith(_LIVE_KEYS) and _value(running, key) != _value(wanted, key)]
    if changed:
        raise ConfigError(
            f"{', '.join(changed)} cannot change in a running cluster, as the numbers of routers and workers and the "
            "policy can; run `baton down` first"
        )


def _value(config: Config, key: str) -> object:
    section, name = key.split(".")
    return getattr(getattr(config, section), name)
