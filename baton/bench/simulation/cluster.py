"""Plays a workload through the real router to simulated workers."""

from collections import deque
from functools import partial
from statistics import fmean

import msgspec

from baton import messages as m
from baton.bench.prompts import Prompts
from baton.bench.records import Record, Recording, Serving
from baton.bench.simulation.costs import Costs, StepTimes
from baton.bench.simulation.timeline import Timeline
from baton.bench.simulation.workers import SimulatedDecodeWorker, SimulatedPrefillWorker, World
from baton.bench.workload import Workload
from baton.cache.hashing import BlockHashes
from baton.config.schema import Config
from baton.errors import BatonError
from baton.router.core import Router
from baton.router.generation import Generation
from baton.router.request import Request
from baton.sampling import Sampling


class Simulator:
    """For one workload, at any rate. Its prompts are hashed once, and from then on their tokens do not matter."""

    def __init__(self, workload: Workload, costs: Costs, link_bytes_per_s: float, door_s: float = 0.0) -> None:
        """`door_s` is what the client, the network and the router's door add to each request."""
        self.door_s = door_s
        self.workload, self.costs, self.link_bytes_per_s = workload, costs, link_bytes_per_s
        self.times = StepTimes(costs)
        prompts, size = Prompts(workload.block_tokens), costs.cache_spec.block_tokens
        self.hashes = [
            BlockHashes(prompts.token_ids(request), size, "").span(0, request.prompt_tokens // size)
            for request in workload.requests
        ]

    def run(self, config: Config, rate: float | None = None) -> Recording:
        cluster = _Cluster(self, config)
        for number, request in enumerate((self.workload.at_rate(rate) if rate else self.workload).requests):
            cluster.timeline.at(request.arrival_s + self.door_s, partial(cluster.submit, number))
        return cluster.run()

    def saturation(self, config: Config) -> float:
        """Requests per second, when they come as fast as the decode workers have places for them.

        It is the rate of first tokens, short of the last tenth, because workers fall idle while the last long prompts
        are computed. A load too small to fill the places twice would hide their limit, so that is worked out.
        """
        places = config.decode.workers * config.decode.max_running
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
        self._simulator = simulator
        self._recording = Recording()
        self._deliveries: dict[int, list[float]] = {}
        self._router = Router(config, self._post, self._record, lambda: timeline.now)
        world = World(
            config=config,
            costs=simulator.costs,
            times=simulator.times,
            link_bytes_per_s=simulator.link_bytes_per_s,
            timeline=timeline,
            to_router=self._router.on_message,
            hashes_of=lambda job: simulator.hashes[job.tokens[0]],
            on_tokens=lambda request, moments: self._deliveries[request].extend(moments),
        )
        workers = [
            *(SimulatedPrefillWorker(world, "prefill", number) for number in range(config.prefill.workers)),
            *(SimulatedDecodeWorker(world, "decode", number) for number in range(config.decode.workers)),
        ]
        self._workers = {worker.link: worker for worker in workers}
        for worker in workers:
            for message in worker.introduction():
                self._router.on_message(worker.link, message)
        timeline.run()

    def run(self) -> Recording:
        self.timeline.run()
        if self._deliveries:
            raise BatonError(f"the simulated cluster stalled with {len(self._deliveries)} requests unfinished")
        return self._recording

    def submit(self, number: int) -> None:
        planned = self._simulator.workload.requests[number]
        generation = Generation([number] * planned.prompt_tokens, Sampling(max_tokens=planned.output_tokens))
        try:
            self._deliveries[self._router.submit(generation, self._simulator.hashes[number]).id] = []
        except BatonError as error:
            now = self.timeline.now
            arrival_s = now - self._simulator.door_s
            record = Record(
                arrival_s=arrival_s, prompt_tokens=planned.prompt_tokens, outcome="failed", error=str(error)
            )
            self._recording.add(record, [], now)
            self.submit_next()

    def submit_next(self) -> None:
        if self.backlog:
            self.timeline.at(0, partial(self.submit, self.backlog.popleft()))

    def _post(self, link: bytes, message: m.ToWorker) -> None:
        self._workers[link].post(message)

    def _record(self, request: Request) -> None:
        job = request.job
        record = Record(
            arrival_s=request.times["routed"] - self._simulator.door_s,
            prompt_tokens=job.prompt_length,
            output_tokens=len(request.reply),
            cached_tokens=request.cached_tokens,
            serving=msgspec.convert(request.served, Serving, from_attributes=True),
        )
        self._recording.add(record, self._deliveries.pop(request.id), self.timeline.now)
        self.submit_next()
