"""A worker as a process: load, register, then loop until told to stop."""

import gc
import logging
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing

import torch

from baton import messages as m
from baton.config.schema import Config, Role
from baton.distributed.device import choose_device
from baton.distributed.rendezvous import Rendezvous, rendezvous
from baton.engine.engine import BUSY_WAIT_S
from baton.engine.lockstep import LockstepEngine, Proposal
from baton.engine.runner.step import Step
from baton.errors import BatonError
from baton.kv_transfer.rank_part import Done, Order
from baton.kv_transfer.rdma import for_other_nodes
from baton.kv_transfer.replica import Replica
from baton.models.registry import LoadedModel, load_model
from baton.wire import interface_of
from baton.worker.assembly import build_worker, start_engine, start_transfers
from baton.worker.behaviour import Behaviours
from baton.worker.device_watch import DeviceWatch
from baton.worker.preflight import run_checks
from baton.worker.profiling import Profiler
from baton.worker.ranks import RankGroup, Work
from baton.worker.router_connections import RouterConnections
from baton.worker.watchdog import Watchdog
from baton.worker.worker import Worker

logger = logging.getLogger(__name__)
_IDLE_WAIT_S = 0.1
_REPORT_INTERVAL_S = 0.2


def run_worker(role: Role, behaviours: Behaviours, config: Config, local_rank: int = 0) -> None:
    profiler = Profiler()
    if config.worker(role).tp == 1:
        return _run_rank(role, behaviours, profiler, rendezvous(config, role, 0, Work))
    # Closing a process group waits for the other ranks, which may be gone or stuck. So a rank ends without doing so.
    status = 1
    try:
        _run_rank(role, behaviours, profiler, rendezvous(config, role, local_rank, Work))
        status = 0
    except SystemExit:
        status = 0
    except BatonError as error:
        print(f"error: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)


def _run_rank(role: Role, behaviours: Behaviours, profiler: Profiler, joined: Rendezvous) -> None:
    settings = joined.config.worker(role)
    if joined.channel and settings.nodes > 1:  # its ranks read KV from each other
        joined = joined._replace(config=for_other_nodes(joined.config, interface_of(joined.channel.address)))
    if settings.threads:
        torch.set_num_threads(settings.threads)
    sys.setswitchinterval(2e-4)  # the reader thread should not wait long for the interpreter
    group = RankGroup(joined.channel, settings.caches, joined.config.router.drain_s)
    watchdog = Watchdog(settings.stall_s, settings.heartbeat_file)
    try:
        if joined.ranks.replica.rank:
            _follow(role, joined, group, watchdog, profiler)
        else:
            _lead(role, behaviours, joined, group, watchdog, profiler)
    finally:
        watchdog.stop()
    if joined.channel and not joined.channel.rank:
        joined.channel.stop_the_others()


def _load(role: Role, joined: Rendezvous, report: Callable[[str], None]) -> LoadedModel:
    config, settings = joined.config, joined.config.worker(role)
    report("checking the machine")
    run_checks(config, joined.ranks, choose_device(config.model, settings.gpu or 0))
    report("fetching the model")
    return load_model(
        config.model,
        config.speculation,
        encoder_only=role == "prefill" and config.model.replay_on_generation,
        gpu=settings.gpu or 0,
        ranks=joined.ranks,
        memory_fraction=settings.memory_fraction,
        host_cache_bytes=int((config.cache.host_gb or 0) * 1e9),
        progress=lambda done: report(f"reading weights {done:.0%}"),
    )


def _lead(
    role: Role, behaviours: Behaviours, joined: Rendezvous, group: RankGroup, watchdog: Watchdog, profiler: Profiler
) -> None:
    """The part of a rank that has a scheduler, and that routers know."""
    name = f"{joined.worker}.{joined.ranks.all.rank}" if joined.ranks.attention_dp else joined.worker
    identity = m.Identity(name, role, socket.gethostname(), os.getpid())
    connections = RouterConnections(joined.config)
    report = _Reporter(identity, connections)
    connections.wait_for_a_router(1)  # so that it hears of a long download
    loaded = _load(role, joined, report)
    weight_bytes = torch.cuda.memory_allocated() if loaded.device.type == "cuda" else 0
    worker, runner = build_worker(identity, behaviours, loaded, joined.config, report, group.tell)
    watch = DeviceWatch(weight_bytes + sum(arena.nbytes for arena in runner.cache.arenas.values()))
    logger.info("%s is ready on %s, with room for %d tokens", identity.id, loaded.device, worker.cache.history_tokens)
    if joined.channel:
        connections.wake_for(joined.channel.socket)
    gc.freeze()  # or a full collection would walk the whole model between two steps
    group.listen_for_sigterm()
    with closing(connections), closing(worker):
        for is_healthy in _serve(worker, connections, group, watch):
            profiler.advance()
            if is_healthy:
                watchdog.feed()


def _serve(worker: Worker, connections: RouterConnections, group: RankGroup, watch: DeviceWatch) -> Iterator[bool]:
    """Yields after each turn of the loop: false if a step is under way, and nothing else has happened."""
    routers = connections.routers
    farewell: list[m.ToRouter] = []
    routers.greet(lambda: worker.introduction() + farewell)
    wait = 0.0
    while True:
        if outgoing := worker.take_messages(watch.working_bytes(), watch.late_kernels):
            routers.send(outgoing)
        if worker.is_told_to_drain:
            group.drain()
        if group.deadline and not farewell:
            logger.info("draining")
            farewell.append(m.Draining())
            routers.send(farewell)
        if group.deadline and (
            (routers.has_drained and not worker.tiers.is_saving) or time.monotonic() > group.deadline
        ):
            group.finish()
        if group.has_ended and not (group.is_first and worker.engine.is_awaited):
            return
        for message in connections.receive(wait):
            worker.handle(message)
        for work in group.receive():
            match work, worker.engine, worker.staging:
                case Proposal() as proposal, LockstepEngine() as engine, _:
                    engine.hear(proposal)
                case Done() as done, _, Replica() as replica:
                    replica.hear(done)
        if isinstance(worker.staging, Replica):
            worker.staging.advance()
        progressed = worker.advance()
        yield progressed or not worker.engine.busy
        wait = 0 if progressed else BUSY_WAIT_S if worker.busy else _IDLE_WAIT_S


def _follow(role: Role, joined: Rendezvous, group: RankGroup, watchdog: Watchdog, profiler: Profiler) -> None:
    """The part of a rank that does its share of whatever the first one does."""
    loaded = _load(role, joined, lambda activity: None)
    _, runner = start_engine(loaded, joined.config, role, lambda _: None, group.tell)
    part = start_transfers(f"{joined.worker}-{loaded.ranks.all.rank}", loaded, runner, joined.config)
    part.answer = group.tell
    gc.freeze()
    group.listen_for_sigterm()
    with closing(part.transport):
        while not group.has_ended:
            watchdog.feed()
            profiler.advance()
            for work in group.receive(0 if part.busy else _IDLE_WAIT_S):
                if isinstance(work, Step):
                    runner.run(work)
                elif isinstance(work, Order):
                    part.obey(work)
            part.advance()
            if part.busy:
                time.sleep(BUSY_WAIT_S)


class _Reporter:
    """Tells the router how loading goes: each new activity, and progress within one a few times a second."""

    def __init__(self, identity: m.Identity, connections: RouterConnections) -> None:
        self._identity = identity
        self._connections = connections
        self._last = "", 0.0

    def __call__(self, activity: str) -> None:
        verb, now = activity.partition(" ")[0], time.monotonic()
        if verb != self._last[0] or now - self._last[1] > _REPORT_INTERVAL_S:
            self._last = verb, now
            self._connections.routers.greet(lambda: [m.Loading(self._identity, activity)])
            self._connections.receive(0)  # which notices new connections
