"""A router and real workers in one thread, so that a test decides what happens between any two steps.

KV still moves through NIXL, and every message is still encoded. Blocks are poisoned when allocated and when freed.
"""

import time
from collections import defaultdict

import torch

from baton import messages
from baton.config.load import load_config
from baton.models.registry import load_model
from baton.roles import BEHAVIOURS
from baton.router.core import Router
from baton.router.generation import Generation
from baton.worker.assembly import build_worker
from tests.support.direct import POISON

SMALL = [
    f"{role}.{setting}"
    for role in ("prefill", "decode")
    for setting in ("cache_tokens=8192", "max_running=24", "step_tokens=1024")
] + ["policy.type=threshold", "model.max_length=512", "transfer.parcel_kib=256", "transfer.staging_parcels=4"]


class InProcessCluster:
    def __init__(self, loaded, config, for_prefill=None, poisoned=True):
        self._poisoned = poisoned
        self.router = Router(config, lambda link, message: self._inboxes[link].append(message))
        self.loaded, self.config, self.workers = loaded, config, {}
        self.tamper = lambda message: message  # sees each message on its way to a worker; None drops it
        self._inboxes = defaultdict(list)
        for role in ("prefill", "decode"):
            for number in range(config.worker(role).workers):
                self.join(f"{role}-{number}", role, (role == "prefill" and for_prefill) or loaded, config)
        self.tick()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for worker in self.workers.values():
            worker.close()

    def join(self, name, role, loaded, config):
        worker, _ = build_worker(messages.Identity(name, role, "here", 0), BEHAVIOURS, loaded, config)
        self.workers[name] = worker
        if self._poisoned:
            _poison_unused_blocks(worker)
        _finish_steps_late(worker)
        for message in worker.introduction():
            self.router.on_message(name.encode(), message)

    def submit(self, prompt, sampling, salt="", images=(), **options):
        return self.router.submit(Generation(list(prompt), sampling, salt, images, **options))

    def generate(self, prompts, sampling, each_tick=lambda: None):
        requests = [self.submit(prompt, sampling) for prompt in prompts]
        self.run_until(lambda: all("ended" in request.times for request in requests), each_tick)
        return requests

    def run_until(self, condition, each_tick=lambda: None):
        deadline = time.monotonic() + 240
        while not condition():
            assert time.monotonic() < deadline, "the cluster has hung"
            each_tick()
            if not self.tick():
                time.sleep(1e-4)

    def tick(self):
        progressed = False
        for name, worker in self.workers.items():
            for message in messages.decode_to_worker(messages.encode(self._inboxes.pop(name.encode(), []))):
                if (message := self.tamper(message)) is not None:
                    worker.handle(message)
            progressed |= worker.advance()
            for message in messages.decode_to_router(messages.encode(worker.take_messages())):
                self.router.on_message(name.encode(), message)
        return progressed

    def lose(self, name):
        self.workers.pop(name).close()
        self.router.on_link_lost(name.encode())

    def preempt(self, worker, chosen):
        """Preempt the running sequences that `chosen` accepts, as a full pool would."""
        if any(map(chosen, worker.scheduler.running)):
            overlap, worker.engine.overlap = worker.engine.overlap, False
            while worker.engine.busy:
                worker.advance()
            worker.engine.overlap = overlap
        victims = list(filter(chosen, worker.scheduler.running))
        for sequence in victims:
            worker.scheduler.recompute(sequence)
        return victims

    def assert_nothing_held(self):
        self.tick()
        self.run_until(lambda: not any(w.busy or self._inboxes[n.encode()] for n, w in self.workers.items()))
        self.tick()
        for name, worker in self.workers.items():
            scheduler = worker.scheduler
            assert not (scheduler.waiting or scheduler.running or scheduler.reserved), name
            assert (worker.cache.pinned, worker.staging.leased) == (0, 0), name
        assert all(status.requests == status.blocks_pinned == 0 for status in self.router.workers())
        assert not any(member.queued_tokens for member in self.router.members.by_link.values())


def start_cluster(*settings):
    """With the models that worker programs would load for these settings."""
    config = load_config(overrides=[*SMALL, *settings])
    whole = load_model(config.model, config.speculation)
    half = config.model.replay_on_generation and load_model(config.model, config.speculation, encoder_only=True)
    return InProcessCluster(whole, config, half)


def reply(request):
    return list(request.reply)


def _poison_unused_blocks(worker):
    tensors = worker.engine.runner.cache
    for group in tensors.spec.groups:
        arena, pool = tensors.arenas[group.name], worker.cache.pools[group.name]
        fields = [tensors[field.name].flatten(1).view(torch.uint8) for field in group.fields]

        def poison(block, fields=fields, arena=arena):
            for field in fields:
                field[block] = POISON
            if arena.is_cuda:
                torch.cuda.synchronize()  # or it could land after an unpack, which has a stream of its own
            return block

        def unpin(block, unpin=pool.unpin, pool=pool, poison=poison):
            unpin(block)
            if pool.is_free(block):
                poison(block)

        pool.allocate = lambda allocate=pool.allocate, poison=poison: poison(allocate())
        pool.unpin = unpin


def _finish_steps_late(worker):
    """A CPU step is done as soon as it is launched. Pretend otherwise, so that the next is planned on top of it."""
    launch = worker.engine.runner.launch
    worker.engine.step_times.predict = lambda shape, padding: 0.0

    def launch_late(*step):
        pending = launch(*step)
        advance, answers = pending.advance, iter([False])
        pending.advance = lambda: advance() and next(answers, True)
        return pending

    worker.engine.runner.launch = launch_late
