"""The checks of `baton accept`. Each gives a verdict and the figures behind it."""

import asyncio
import math
import secrets
from collections import Counter
from collections.abc import AsyncIterator
from statistics import median
from typing import Annotated, Any

from msgspec import Meta, Struct

from baton.bench import gsm8k
from baton.bench.acceptance.same_replies import SECOND_TURN, Pair, ask_in_every_way
from baton.bench.links import links_of
from baton.bench.live import find_vocab_size
from baton.bench.prompts import Prompts
from baton.bench.replay import Bodies, Replay
from baton.bench.server import Server, ServerError, UnreachableError
from baton.bench.summary import Targets, mean_acceptance_length, summarise
from baton.bench.synthetic import converse, long_agents

_ANSWER_S = 30  # for the first request, which a router answers at once
_CONVERSATIONS_EACH = 2
_STANDARD_ERRORS = 3  # by which an accuracy may fall short: a sound cluster then fails one run in 700
_LENGTH_SHARE = 0.9  # of the expected acceptance length; `speculation.shorten` leaves some drafts unverified


class Standards(Struct, frozen=True):
    """The options of `baton accept` that say what to ask of the cluster, and what to expect."""

    link_gb_per_s: float
    tokens_only: bool
    context: int
    clients: int
    stream_tokens_per_s: float
    accuracy: float
    acceptance_length: float
    max_tokens: int


class Verdict(Struct, frozen=True):
    check: str
    passed: bool
    finding: str
    details: Any = None


class _Model(Struct):
    id: str
    max_model_len: int | None = None


class _Models(Struct):
    data: Annotated[list[_Model], Meta(min_length=1)]


class _Cluster(Struct):
    workers: list[dict[str, Any]]


class Acceptance:
    def __init__(
        self, server: Server, standards: Standards, examples: list[gsm8k.Problem], problems: list[gsm8k.Problem]
    ) -> None:
        self._server, self._standards, self._examples, self._problems = server, standards, examples, problems
        self.model, self._max_length = "", 0

    async def run(self) -> AsyncIterator[Verdict]:
        """A check that the server refuses fails, and the others still run."""
        card = await self._find_model()
        if not card.max_model_len:
            raise ServerError(f"{self._server.url} has no decode worker yet")
        self.model, self._max_length = card.id, card.max_model_len
        checks = {"links": self._links, "replies": self._replies, "speed": self._speed, "GSM8K": self._gsm8k}
        for name, check in checks.items():
            try:
                verdicts = await check()
            except UnreachableError:
                raise
            except ServerError as error:
                verdicts = [Verdict(name, False, str(error))]
            for verdict in verdicts:
                yield verdict

    async def _find_model(self) -> _Model:
        try:
            models: _Models = await asyncio.wait_for(self._server.call("/v1/models", reply_type=_Models), _ANSWER_S)
        except UnreachableError:
            raise
        except (ServerError, TimeoutError) as error:
            cause = str(error) or f"no answer in {_ANSWER_S} s"
            raise ServerError(f"cannot list the models at {self._server.url}: {cause}") from error
        return models.data[0]

    async def _links(self) -> list[Verdict]:
        cluster = await self._server.call("/v1/cluster", reply_type=_Cluster)
        links, least = links_of(cluster.workers), self._standards.link_gb_per_s
        if not links:
            return [Verdict("links", False, "there is no prefill worker")]
        slowest = min(links, key=lambda link: link.bytes_per_s or 0)
        passed = bool(slowest.bytes_per_s and slowest.bytes_per_s >= least * 1e9)
        finding = f"the slowest of {len(links)} is {slowest}; expected {least:g} GB/s"
        return [Verdict("links", passed, finding, list(map(str, links)))]

    async def _replies(self) -> list[Verdict]:
        pairs = await ask_in_every_way(self._server, self.model, min(self._standards.context, self._max_length // 2))
        cluster = await self._server.call("/v1/cluster", reply_type=_Cluster)
        if any(worker.get("rounds_state") for worker in cluster.workers):
            pairs = [pair for pair in pairs if pair.way != SECOND_TURN]
        return [judge_routes(pairs), judge_equality(pairs, tokens_only=self._standards.tokens_only)]

    async def _speed(self) -> list[Verdict]:
        standards, server = self._standards, self._server
        load = converse(long_agents(_CONVERSATIONS_EACH * standards.clients, standards.context))
        load = load.clipped(max(1, self._max_length - max(each.output_tokens for each in load.requests)))
        prompts = Prompts(load.block_tokens, await find_vocab_size(server, self.model), secrets.randbits(32))
        replay = Replay(server, load, Bodies(self.model, prompts), standards.clients)
        await replay.run()
        summary = summarise(replay.recording, Targets())
        if summary.completed < len(load.requests) or not summary.first_token_s:
            finding = f"{summary.completed} of {len(load.requests)} requests completed: {', '.join(summary.errors)}"
            return [Verdict("speed", False, finding, summary)]
        speed = median([*filter(None, (each.stream_tokens_per_s for each in replay.recording.records))] or [0])
        finding = (
            f"{standards.clients} agents get {speed:.0f} tokens/s each (expected {standards.stream_tokens_per_s:g}) "
            f"and {summary.output_tokens_per_s:.0f} in all; first token {summary.first_token_s.p50:.2f} s at p50 and "
            f"{summary.first_token_s.p90:.2f} s at p90; {summary.hit_rate or 0:.0%} cached"
        )
        return [Verdict("speed", speed >= standards.stream_tokens_per_s, finding, summary)]

    async def _gsm8k(self) -> list[Verdict]:
        answers: list[gsm8k.Answer] = []
        limit = self._standards.max_tokens
        await gsm8k.score(self._server, self._examples, self._problems, answers.append, max_tokens=limit)
        return judge_answers(answers, len(self._examples), self._standards)


def judge_routes(pairs: list[Pair]) -> Verdict:
    routes = Counter(reply.route for pair in pairs for reply in (pair.alone, pair.other))
    across = sum(pair.alone.route != pair.other.route for pair in pairs)
    finding = f"{routes['local']} local and {routes['remote']} remote; {across} requests were compared across the two"
    return Verdict("routes", across > 0, finding)


def judge_equality(pairs: list[Pair], *, tokens_only: bool) -> Verdict:
    counts: dict[str, Counter[str]] = {}
    for way, alone, other in pairs:
        same_tokens = alone.token_ids == other.token_ids
        same = {"same tokens": same_tokens, "same bits": same_tokens and alone.logprobs == other.logprobs}
        counts.setdefault(way, Counter()).update({"asked": 1} | {name: int(holds) for name, holds in same.items()})
    total = sum(counts.values(), Counter())
    finding = (
        f"of {len(pairs)} replies, {total['same tokens']} had the same tokens and {total['same bits']} the same bits"
    )
    compared = "same tokens" if tokens_only else "same bits"
    differing = [way for way, count in counts.items() if count[compared] < count["asked"]]
    has_hits = any(pair.other.cached_tokens for pair in pairs)
    finding += f"; they differed {', '.join(differing)}" * bool(differing) + "; no prefix was cached" * (not has_hits)
    return Verdict("equal bits", has_hits and not differing, finding, counts)


def judge_answers(answers: list[gsm8k.Answer], shots: int, standards: Standards) -> list[Verdict]:
    expected, accuracy = standards.accuracy / 100, sum(each.correct for each in answers) / len(answers)
    least = max(0, expected - _STANDARD_ERRORS * math.sqrt(expected * (1 - expected) / len(answers)))
    errors = [each.error for each in answers if each.error]
    finding = f"{accuracy:.2%} of {len(answers)}, {shots}-shot; expected {expected:.2%}, and at least {least:.2%}"
    finding += f"; {len(errors)} requests failed: {errors[0]}" if errors else ""
    length = mean_acceptance_length(each.served.acceptance_length for each in answers if each.served) or 1.0
    shortest = _LENGTH_SHARE * standards.acceptance_length
    drafts = f"{length:.2f} tokens a round; expected {standards.acceptance_length:g}, and at least {shortest:.2f}"
    return [
        Verdict("GSM8K", accuracy >= least and not errors, finding, gsm8k.describe(answers, shots).splitlines()),
        Verdict("acceptance length", length >= shortest, drafts),
    ]
