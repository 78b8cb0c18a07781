"""The real router and the real worker, each in a process that can be frozen or killed."""

from concurrent.futures import Future

from baton import messages as m
from baton.bench.simulation.process import WorkerProcess
from baton.cache.manager import CacheManager
from baton.cache.sizing import block_counts
from baton.engine.engine import Engine
from baton.engine.scheduler.buckets import Buckets
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.speculation.draft_budget import DraftBudget
from baton.roles import BEHAVIOURS
from baton.router.core import Router
from baton.worker.worker import ServedModel, Worker
from tests.simulation import device, model, storage
from tests.simulation.network import Connection, Transport

MAX_LENGTH = 56


class RouterNode:
    def __init__(self, world):
        self.is_alive, self.frozen_until, self.connections = True, 0.0, {}
        self.losses = 0  # of workers, by a lost connection or a change of role
        clock, tag = lambda: world.timeline.now, next(world.serial)
        self.core = Router(world.config, self._send, world.clients.on_end, clock, tag=tag)

    def lose(self, link):
        del self.connections[link]
        self.losses += 1
        self.core.on_link_lost(link)

    def poll(self):
        self.core.tick()

    def _send(self, link, message):
        if link in self.connections:
            self.connections[link].send_down(message)


class WorkerNode(WorkerProcess):
    """Each draws its own sizes, small enough that its pools and its batch are often full."""

    def __init__(self, world, role):
        super().__init__(world.timeline)
        self.id, self.is_alive, self.frozen_until, self.leaves_at = f"w{next(world.serial)}", True, 0.0, None
        self.random, self._world = world.random, world
        random, spec, drafts = world.random, world.spec, world.drafts
        max_running, step_tokens, reach = random.choice((2, 4, 8)), random.choice((8, 32, 64)), drafts and drafts + 1
        sizes = {"max_running": max_running, "step_tokens": step_tokens, "draft_reach": reach}
        counts = block_counts(spec, 1 << 30, **sizes, max_tokens=MAX_LENGTH * random.choice((1, 2, 8)))
        buckets = Buckets(MAX_LENGTH, drafts)
        if random.random() < 0.5:
            buckets.add_for_streams(max_running)
            buckets.add_for_prompts(spec, max_running, step_tokens)
        scheduler = Scheduler(CacheManager(spec, counts), max_running, step_tokens, MAX_LENGTH, reach, buckets)
        runner, budget = device.Runner(self, spec, counts, buckets, reach), DraftBudget(drafts, random.random() < 0.5)
        engine = Engine(scheduler, runner, budget, overlap=random.random() < 0.8, clock=self.clock)
        self.slots = device.Slots(self, spec, world.config.transfer, runner)
        self.transport = Transport(world, self, self.slots.slot_bytes)
        identity, served = m.Identity(self.id, role, "", 0), ServedModel({}, model.VOCAB, self._compile)
        self.storage = storage.Storage(world, self)
        parts = world.config, served, engine, self.slots, self.transport, self.storage.stores, self.clock
        self.worker = Worker(identity, BEHAVIOURS, *parts)
        self.routers.greet(lambda: self.worker.introduction() + ([m.Draining()] if self.leaves_at else []))

    @property
    def role(self):
        return self.worker.identity.role

    def on_device(self, moment, action):
        """A device and a network card go on while their host is frozen."""

        def act():
            if self.is_alive:
                action()
                self.wake()

        self.timeline.at(moment, act)

    def drain(self, seconds):
        if self.is_alive and not self.leaves_at:
            self.leaves_at = self.timeline.now + seconds
            self.routers.send([m.Draining()])

    def connect(self, router):
        if router.is_alive and self.is_alive:
            self._world.connections.append(Connection(self._world, router, self))

    def lose(self, connection):
        self.inbox += self.routers.disconnect(connection.send_up)
        self.wake()
        self._world.after(self.random.expovariate(1 / 0.05), self, lambda: self.connect(connection.router))

    def poll(self):
        self.wake()

    def turn(self):
        if self.frozen_until > self.timeline.now:
            self.wake(self.frozen_until)
        elif self.is_alive:
            super().turn()
            if self.leaves_at and (
                (self.routers.has_drained and not self.worker.tiers.is_saving) or self.timeline.now > self.leaves_at
            ):
                self._world.kill(self)

    def _compile(self, sampling):
        future = Future()
        self.on_device(self.timeline.now + self.random.expovariate(1 / 0.01), lambda: future.set_result(None))
        return future
