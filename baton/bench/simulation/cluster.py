"""Plays a workload through the real router and workers, on simulated time."""

from collections import deque
from functools import partial
from statistics import fmean
from typing import get_args

import msgspec
from msgspec.structs import replace

from baton import messages as m
from baton.bench.prompts import Prompts
from baton.bench.records import Record, Recording, Serving
from baton.bench.simulation.costs import Costs, StepTimes
from baton.bench.simulation.timed_tier import Medium
from baton.bench.simulation.timed_worker import Hardware, TimedWorker
from baton.bench.simulation.timeline import Timeline
from baton.bench.workload import Workload
from baton.cache.hashing import BlockHashes
from baton.config.schema import Config, Role
from baton.errors import BatonError
from baton.router.core import Router
from baton.router.generation import Generation
from baton.router.request import Request
from baton.sampling import Sampling
from baton.worker.routers import Send

_TICK_S = 0.2  # as in a real router
_LONGEST_IDLE_S = 60.0


class Simulator:
    """For one workload, at any rate."""

    def __init__(
        self,
        workload: Workload,
        costs: Costs,
        link_bytes_per_s: float,
        door_s: float = 0.0,
        acceptance: float = 0.0,
        disk_bytes_per_s: float = 5e9,
        prefill_costs: Costs | None = None,
    ) -> None:
        """`door_s` is what the client, the network and the router's front end add to each request.

        Each role's workers have the ranks with which its costs were measured.
        """
        if prefill_costs and prefill_costs.cache_spec != costs.cache_spec:
            raise BatonError("the two roles' costs are of different caches: measure one model, with the same settings")
        self.workload, self.door_s = workload, door_s
        self.hardware = Hardware(costs, StepTimes(costs), link_bytes_per_s, acceptance, disk_bytes_per_s)
        self.hardware_of = {"prefill": self.hardware, "decode": self.hardware}
        if prefill_costs:
            self.hardware_of["prefill"] = self.hardware._replace(costs=prefill_costs, times=StepTimes(prefill_costs))
        self.prompts, size = Prompts(workload.block_tokens), costs.cache_spec.block_tokens
        self.hashes = [  # once, for every run's router
            BlockHashes(self.prompts.token_ids(request), size, "").span(0, request.prompt_tokens // size)
            for request in workload.requests
        ]

    def run(self, config: Config, rate: float | None = None) -> Recording:
        cluster = _Cluster(self, config)
        for number, request in enumerate((self.workload.at_rate(rate) if rate else self.workload).requests):
            cluster.timeline.at(request.arrival_s + self.door_s, partial(cluster.submit, number))
        return cluster.run()

    def run_clients(self, config: Config, clients: int) -> Recording:
        """Each client sends a request when its last has ended, and stays with a conversation until that is over."""
        cluster, latest = _Cluster(self, config), dict[int | None, int]()
        for number, request in enumerate(self.workload.requests):
            if request.conversation is not None and request.conversation in latest:
                cluster.next_turns[latest[request.conversation]] = number
            else:
                cluster.backlog.append(number)
            latest[request.conversation] = number
        for _ in range(clients):
            cluster.submit_next()
        return cluster.run()

    def laid_out(self, config: Config) -> Config:
        roles = {}
        for role in get_args(Role):
            costs, given = self.hardware_of[role].costs, config.worker(role)
            if given.tp > 1 and (given.tp, given.attention_dp) != (costs.ranks, costs.attention_dp):
                measured = f"tp={costs.ranks} attention_dp={costs.attention_dp}".lower()
                raise BatonError(f"{role}.tp and {role}.attention_dp differ from those of its costs, {measured}")
            roles[role] = replace(given, tp=costs.ranks, attention_dp=costs.attention_dp)
        return replace(config, **roles)

    def saturation(self, config: Config) -> float:
        """Requests per second, when they come as fast as the decode workers have places for them.

        It is the rate of first tokens, short of the last tenth, because workers fall idle while the last long prompts
        are computed. A load too small to fill the places twice would hide their limit, so that is worked out.
        """
        decode = self.laid_out(config).decode
        places = decode.workers * decode.caches * (decode.max_running or self.hardware.costs.max_running)
        cluster = _Cluster(self, config)
        cluster.backlog.extend(range(len(self.hashes)))
        for _ in range(places):
            cluster.submit_next()
        records = cluster.run().records
        served = [(each, each.first_token_s) for each in records if each.first_token_s is not None]
        if not served:
            raise BatonError(f"no request could be served: {records[0].error}")
        moments = sorted(each.arrival_s + first_s for each, first_s in served)
        counted = len(moments) - len(moments) // 10
        decoding_s = fmean(each.end_to_end_s - first_s for each, first_s in served)
        interval_s = max(moments[counted - 1] / counted, decoding_s / places)
        return len(records) / len(served) / interval_s  # refused requests take no time


class _Cluster:
    def __init__(self, simulator: Simulator, config: Config) -> None:
        self.timeline = timeline = Timeline()
        self.backlog: deque[int] = deque()  # each is sent when another has ended
        self.next_turns: dict[int, int] = {}  # these are sent, in place of one of the backlog, when their keys end
        self._numbers: dict[Request, int] = {}
        self._simulator, config = simulator, simulator.laid_out(config)
        self._recording = Recording()
        self._deliveries: dict[Request, list[float]] = {}
        self._arriving: list[float] = []  # when the tokens of the message under way were made
        self._router = Router(config, self._post, self._record, lambda: timeline.now, tag=1)
        self._links: dict[bytes, tuple[TimedWorker, Send]] = {}
        cache, hardware = config.cache, simulator.hardware
        disk = Medium("disk", int(cache.disk_gb * 1e9), hardware.disk_bytes_per_s) if cache.disk_path else None
        for role in get_args(Role):
            for number in range(config.worker(role).workers):
                worker = timeline, simulator.hardware_of[role], config, role, f"{role}-{number}"
                ranks = [TimedWorker(*worker, rank, disk) for rank in range(config.worker(role).caches)]
                for rank in ranks:
                    rank.siblings = [each for each in ranks if each is not rank]
                    self._connect(rank)
        timeline.run()

    def run(self) -> Recording:
        self.timeline.at(0, self._tick)
        self.timeline.run()
        if self._deliveries:
            raise BatonError(f"the simulated cluster stalled with {len(self._deliveries)} requests unfinished")
        self._recording.role_changes = sum(process.worker.epoch for process, _ in self._links.values())
        return self._recording

    def submit(self, number: int) -> None:
        planned = self._simulator.workload.requests[number]
        generation = Generation(self._simulator.prompts.token_ids(planned), Sampling(max_tokens=planned.output_tokens))
        try:
            request = self._router.submit(generation, self._simulator.hashes[number])
        except BatonError as error:
            now = self.timeline.now
            arrival_s = now - self._simulator.door_s
            record = Record(
                arrival_s=arrival_s, prompt_tokens=planned.prompt_tokens, outcome="failed", error=str(error)
            )
            self._recording.add(record, [], now)
            self.submit_next(number)
        else:
            self._numbers[request] = number
            deliveries = self._deliveries[request] = []
            request.on_news = lambda: deliveries.extend(self._arriving)

    def submit_next(self, ended: int | None = None) -> None:
        if ended in self.next_turns:
            self.timeline.at(0, partial(self.submit, self.next_turns[ended]))
        elif self.backlog:
            self.timeline.at(0, partial(self.submit, self.backlog.popleft()))

    def _tick(self) -> None:
        """While nothing happens for long, as in a pause of the load, the ticks pause too."""
        self._router.tick()
        if (due := self.timeline.next_moment) is not None:
            now = self.timeline.now
            self.timeline.at(max(now + _TICK_S, due - _LONGEST_IDLE_S), self._tick)

    def _connect(self, process: TimedWorker) -> None:
        link = process.worker.identity.id.encode()

        def send(batch: list[m.ToRouter]) -> None:
            self.timeline.at(process.clock(), partial(self._deliver, link, batch, process.runner.last_step_s))

        self._links[link] = process, send
        process.routers.connect(send)

    def _deliver(self, link: bytes, batch: list[m.ToRouter], step_s: float) -> None:
        now = self.timeline.now
        for message in batch:
            if isinstance(message, m.Tokens):
                steps = len(message.sample.tokens) - message.sample.accepted
                self._arriving = [now - ago * step_s for ago in range(steps - 1, -1, -1)]
            self._router.on_message(link, message)

    def _post(self, link: bytes, message: m.ToWorker) -> None:
        process, send = self._links[link]
        process.receive(send, [message])

    def _record(self, request: Request) -> None:
        job = request.job
        record = Record(
            arrival_s=request.times["routed"] - self._simulator.door_s,
            prompt_tokens=job.prompt_length,
            output_tokens=len(request.reply),
            cached_tokens=request.cached_tokens,
            serving=msgspec.convert(request.served, Serving, from_attributes=True),
        )
        self._recording.add(record, self._deliveries.pop(request), self.timeline.now)
        self.submit_next(self._numbers.pop(request))
