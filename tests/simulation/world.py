"""One cluster, its load and its faults, all drawn from one seed."""

from collections import Counter
from functools import partial
from itertools import count
from random import Random

from baton.bench.simulation.timeline import Timeline
from baton.config.schema import (
    CacheConfig,
    Config,
    ModelConfig,
    PlannerConfig,
    PolicyConfig,
    RouterConfig,
    TransferConfig,
)
from tests.simulation import faults, model
from tests.simulation.clients import Clients
from tests.simulation.nodes import RouterNode, WorkerNode

_PROMPTS = 150
_POLL_S = 0.1  # as an idle worker's loop
_SETTLE_S = 30.0  # after the last fault; a request that is open by then is never answered


class World:
    def __init__(self, seed, folder):
        random = self.random = Random(seed)
        self.timeline, self.serial, self.counts = Timeline(), count(1), Counter()
        self.spec, self.drafts = random.choice(model.SPECS), random.choice((0, 0, 2))
        self.config = _draw_config(random, self.spec, folder)
        self.routers, self.workers, self.connections = [], {}, []
        self.clients = Clients(self)
        # Each seed leaves some kinds of fault out, so that they do not always mask the others.
        self._chances = {name: most * random.choice((0, 0.2, 1)) for name, most in faults.CHANCES.items()}
        self._faults = [fault for fault in faults.FAULTS if random.random() < 0.6]
        self._calm_at = 0.0

    def run(self):
        """Raises AssertionError, or whatever the real code raised."""
        random, at, moment = self.random, self.timeline.at, 0.05
        for _ in range(random.randint(1, 3)):
            self._start_router()
        for role in ["decode"] * random.randint(1, 3) + ["prefill"] * random.randint(1, 2):
            self._start_worker(role)
        rate, faults_per_prompt = random.choice((40, 80, 160)), random.choice((0.03, 0.1))
        for _ in range(_PROMPTS):
            moment += random.expovariate(rate)
            at(moment, self._send)
            if self._faults and random.random() < faults_per_prompt:
                at(moment + random.random() / 50, self._inject)
        self._calm_at = moment + _POLL_S
        self._poll()
        self.timeline.run()
        assert not self.clients.open, f"{len(self.clients.open)} requests were never answered"
        for node in self.workers.values():
            self.counts["changes of role"] += node.worker.epoch
            for name, tier in node.worker.tiers.statuses().items():
                self.counts.update({f"{name} tier: {reason}": count for reason, count in tier.failures.items()})
        assert not (leaks := self._leaks()), f"left behind: {leaks}"

    def happens(self, name):
        if happens := self.timeline.now < self._calm_at and self.random.random() < self._chances[name]:
            self.counts[f"fault: {name}"] += 1
        return happens

    def after(self, seconds, node, action):
        """A frozen node acts when it thaws, and a dead one never."""

        def act():
            if node.frozen_until > self.timeline.now:
                self.timeline.at(node.frozen_until, act)
            elif node.is_alive:
                action()

        self.timeline.at(self.timeline.now + seconds, act)

    def nodes(self):
        return [*self.routers, *self.workers.values()]

    def any_worker(self):
        return self.random.choice(list(self.workers.values()))

    def connections_of(self, node):
        return [each for each in self.connections if node in (each.router, each.process)]

    def kill(self, node, replaced_in_s=0.05):
        node.is_alive = False
        for connection in self.connections_of(node):
            connection.cut()
        if node in self.routers:
            self.routers.remove(node)
            self.clients.lose(node)
            self.timeline.at(self.timeline.now + replaced_in_s, self._start_router)
        else:
            del self.workers[node.id]
            self.timeline.at(self.timeline.now + replaced_in_s, partial(self._start_worker, node.first_role))

    def _start_router(self):
        self.routers.append(router := RouterNode(self))
        for node in self.workers.values():
            self.after(0, node, partial(node.connect, router))

    def _start_worker(self, role):
        node = WorkerNode(self, role)
        self.workers[node.id], node.first_role = node, role
        for router in self.routers:
            node.connect(router)

    def _send(self):
        if self.routers:
            router = self.random.choice(self.routers)
            self.after(0, router, partial(self.clients.send, router))

    def _inject(self):
        fault, seconds = self.random.choice(self._faults), self.random.choice((0.01, 0.1, 0.5)) * self.random.random()
        self.counts[f"fault: {fault.__name__.replace('_', ' ')}"] += 1
        self._calm_at = max(self._calm_at, self.timeline.now + seconds + _POLL_S)
        fault(self, seconds)

    def _poll(self):
        now = self.timeline.now
        if now < self._calm_at or (now < self._calm_at + _SETTLE_S and (self.clients.open or self._leaks())):
            for node in self.nodes():
                self.after(0, node, node.poll)
            self.timeline.at(now + _POLL_S, self._poll)

    def _leaks(self):
        found = {}
        for name, node in self.workers.items():
            worker, scheduler = node.worker, node.worker.scheduler
            found[f"sequences on {name}"] = len([*scheduler.waiting, *scheduler.reserved, *worker._sequences])
            found[f"rows on {name}"] = scheduler.max_running - len(scheduler._free_rows)
            found[f"transfers on {name}"] = len(worker.sender.transfers) + len(worker._source._deliveries)
            found[f"pinned blocks on {name}"], found[f"slots on {name}"] = worker.cache.pinned, node.slots.leased
            found[f"restores on {name}"] = len(worker.tiers.source._restores)
        for number, router in enumerate(self.routers):
            found[f"requests on router {number}"] = len(router.core._requests) + len(router.core._transfers.requests)
            found[f"loans on router {number}"] = len(router.core._loans.requests)
            for member in router.core.members.by_link.values():
                found[f"load on {member.id}, by router {number}"] = member.load + len(member.promises) + member.loans
        return {what: amount for what, amount in found.items() if amount}


def _draw_config(random, spec, folder):
    kind = random.choice(("threshold", "threshold", "always_remote", "adaptive"))
    limit, pull = random.choice((4, 10)), random.choice(("auto", "always", "always"))
    return Config(
        model=ModelConfig(replay_on_generation=bool(spec.replay_tail) and random.random() < 0.5),
        policy=PolicyConfig(type=kind, max_local_prefill_tokens=limit, pull=pull, gap_ms=8, first_token_ms=60),
        cache=CacheConfig(
            host_gb=random.choice((0, 2e-5, 1e-3)),
            disk_path=random.choice(("", folder)),
            disk_gb=random.choice((1e-4, 1e-3)),
        ),
        planner=PlannerConfig(enabled=random.random() < 0.3, window_s=0.1),
        router=RouterConfig(wait_for_worker_s=1),
        transfer=TransferConfig(
            parcel_kib=random.choice((2, 8, 32)), staging_parcels=random.choice((1, 2, 4)), timeout_s=0.2
        ),
    )
