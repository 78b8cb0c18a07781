"""The router's Prometheus metrics. docs/observability.md describes each."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import REGISTRY, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.router.demand import Demand
from baton.router.members import Member, Members
from baton.router.request import Request
from baton.sampling import Sample

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_TOKENS = [4**power for power in range(2, 11)]


class _Gaps(Collector):
    """A histogram without `Histogram`'s locks and linear search, since every token is counted in it."""

    def __init__(self) -> None:
        self._counts = [0] * (len(_SECONDS) + 1)
        self._sum = 0.0
        REGISTRY.register(self)

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_SECONDS, seconds)] += 1
        self._sum += seconds

    def collect(self) -> Iterator[Metric]:
        bounds = [*(str(float(bound)) for bound in _SECONDS), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        yield HistogramMetricFamily("baton_inter_token_seconds", "Between two steps of a request", buckets, self._sum)


REQUESTS = Counter("baton_requests", "Requests that produced a token", ["route", "reason"])
PROMPT_TOKENS = Counter("baton_prompt_tokens", "Prompt tokens of those requests")
CACHED_TOKENS = Counter("baton_cached_prompt_tokens", "Those of them that the decode worker had in its prefix cache")
GENERATED_TOKENS = Counter("baton_generated_tokens", "Tokens of requests that have ended")
UNCACHED_TOKENS = Histogram("baton_uncached_tokens", "Prompt tokens that the decode worker lacked", buckets=_TOKENS)
QUEUE = Histogram("baton_queue_seconds", "From routing a request to its admission", buckets=_SECONDS)
FIRST_TOKEN = Histogram("baton_first_token_seconds", "From routing a request to its first token", buckets=_SECONDS)
END_TO_END = Histogram(
    "baton_request_seconds", "From routing a request to its last token", buckets=(*_SECONDS, 300, 600, 1800)
)
INTER_TOKEN = _Gaps()
TRANSFER = Histogram("baton_transfer_seconds", "From the end of a prefill to the end of its hand-off", buckets=_SECONDS)
TRANSFERRED_BYTES = Counter("baton_transferred_bytes", "KV moved by completed hand-offs")
FAILED_HANDOFFS = Counter("baton_failed_handoffs", "Hand-offs that were retried or computed locally", ["reason"])
MISPREDICTIONS = Counter("baton_mispredicted_hits", "Requests whose decode worker had less cached than the index said")
PREDICTION_RATIO = Histogram(
    "baton_prediction_ratio",
    "A first token's real time over its estimate",
    ["route"],
    buckets=(0.25, 0.5, 0.67, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 4, 8),
)
PULLS = Counter("baton_pulls", "Prefixes that a prefill worker asked a decode worker for", ["outcome"])
PULLED_BYTES = Counter("baton_pulled_bytes", "KV moved by completed pulls and loans")
LOANS = Counter("baton_loans", "Prefixes that a decode worker was to fetch from another worker", ["outcome"])
RESTORED_TOKENS = Counter("baton_restored_tokens", "Prompt tokens loaded from host memory or disk")
MIGRATIONS = Counter("baton_migrations", "Requests moved to another decode worker")
ROLE_CHANGES = Counter("baton_role_changes", "Changes of role that this router ordered", ["role"])
DRAFT_ROUNDS = Counter("baton_draft_rounds", "Rounds in which a request had drafts verified")
DRAFT_TOKENS = Counter("baton_draft_tokens", "Drafts verified")
ACCEPTED_DRAFTS = Counter("baton_accepted_drafts", "Rounds that accepted the draft at this position", ["position"])
ACCEPTANCE_LENGTH = Histogram(
    "baton_acceptance_length", "A request's tokens per round", buckets=[half / 2 for half in range(2, 17)]
)


def count_first_token(request: Request, now: float) -> None:
    served, seconds = request.served, now - request.times["routed"]
    FIRST_TOKEN.observe(seconds)
    if estimate := served.estimated_local_s if served.route == "local" else served.estimated_remote_s:
        PREDICTION_RATIO.labels(served.route).observe(seconds / estimate)
    PROMPT_TOKENS.inc(request.job.prompt_length)
    CACHED_TOKENS.inc(request.cached_tokens)
    UNCACHED_TOKENS.observe(served.uncached_tokens)
    REQUESTS.labels(served.route, served.reason).inc()


def count_round(sample: Sample) -> None:
    DRAFT_ROUNDS.inc()
    DRAFT_TOKENS.inc(sample.drafted)
    for position in range(sample.accepted):
        ACCEPTED_DRAFTS.labels(position).inc()


def count_end(request: Request) -> None:
    GENERATED_TOKENS.inc(len(request.reply))
    if request.reply and not request.error:
        END_TO_END.observe(request.last_step - request.times["routed"])
    if request.served.acceptance_length:
        ACCEPTANCE_LENGTH.observe(request.served.acceptance_length)


class WorkerGauges(Collector):
    def __init__(self, members: Members, demand: Demand) -> None:
        self._members = members
        self._demand = demand

    def collect(self) -> Iterator[Metric]:
        members = list(self._members.by_link.values())
        for name, meaning in (
            ("waiting", "Requests queued on a worker"),
            ("running", "Requests that a worker has admitted"),
            ("queued_tokens", "Prompt tokens that a worker has yet to compute"),
            ("cache_usage", "The share of a worker's history pool that is pinned"),
            ("working_bytes", "The most GPU memory that a worker has held besides weights and cache"),
            ("late_kernels", "Kernels that a worker compiled or loaded while a request waited"),
            ("preemptions", "Requests that a worker has preempted since it started"),
        ):
            gauge = GaugeMetricFamily(f"baton_worker_{name}", meaning, labels=["worker", "role"])
            for member in members:
                gauge.add_metric([member.id, member.role], getattr(member.status, name))
            yield gauge
        links = GaugeMetricFamily("baton_link_bytes_per_second", "0 if broken", labels=["decode", "prefill"])
        for member in members:
            for peer, speed in member.status.links.items():
                links.add_metric([member.id, peer], speed)
        yield links
        yield from _tier_metrics(members)
        demand = GaugeMetricFamily("baton_demand_workers", "Workers that the load would keep full", labels=["role"])
        for role, workers in self._demand.workers.items():
            demand.add_metric([role], workers)
        yield demand

        # The Kubernetes inference gateway looks for these names unless it is told others.
        decoders = [member.status for member in members if member.role == "decode"]
        usage = sum(status.cache_usage for status in decoders) / max(1, len(decoders))
        yield GaugeMetricFamily("vllm:num_requests_waiting", "In all", sum(each.status.waiting for each in members))
        yield GaugeMetricFamily("vllm:num_requests_running", "In all", sum(status.running for status in decoders))
        yield GaugeMetricFamily("vllm:kv_cache_usage_perc", "The mean over decode workers, from 0 to 1", usage)


def _tier_metrics(members: list[Member]) -> Iterator[Metric]:
    labels = ["worker", "tier"]
    tiers = [([member.id, name], tier) for member in members for name, tier in member.status.tiers.items()]
    for kind, name, meaning in (
        (GaugeMetricFamily, "blocks", "Blocks that a worker could restore"),
        (GaugeMetricFamily, "used_bytes", "The size of a tier; workers that share a folder each report all of it"),
        (CounterMetricFamily, "read_bytes", "KV restored"),
        (CounterMetricFamily, "written_bytes", "KV saved"),
    ):
        metric = kind(f"baton_tier_{name}", meaning, labels=labels)
        for values, tier in tiers:
            metric.add_metric(values, getattr(tier, name))
        yield metric
    failures = CounterMetricFamily("baton_tier_failures", "Reads and writes given up", labels=[*labels, "reason"])
    for values, tier in tiers:
        for reason, count in tier.failures.items():
            failures.add_metric([*values, reason], count)
    yield failures
