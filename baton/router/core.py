"""Each request's life cycle: place it, arrange its hand-off, relay its tokens, and move it if a worker is lost."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial
from itertools import count
from typing import TypeVar
from weakref import WeakValueDictionary

from baton import messages as m
from baton.cache.hashing import BlockHashes
from baton.config.schema import Config, PolicyConfig
from baton.errors import BatonError, ConfigError, OverloadedError, RequestError, UnavailableError
from baton.router import metrics
from baton.router.choice import choose_decode, choose_prefill, situation
from baton.router.generation import Generation, Limits, Served, Update, WorkerStatus
from baton.router.index import Cached
from baton.router.members import Member, Members
from baton.router.policies import load_policy
from baton.router.policy import Rule
from baton.router.reading import Reader, Round
from baton.router.request import Request
from baton.router.streams import Streams
from baton.router.transfers import Handoffs, Send

T = TypeVar("T")

logger = logging.getLogger(__name__)
# A request that was on this many workers when they died may be what killed them.
_MAX_WORKERS_LOST = 2
_BLOCKS_HASHED_AT_ONCE = 256  # a millisecond or two


class Router:
    """Knows workers by their links, and nothing of sockets."""

    def __init__(
        self,
        config: Config,
        send: Send,
        on_end: Callable[[Request], None] = lambda request: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._policy = load_policy(config.policy)
        self._clock = clock
        self.members = Members()
        self.awaits_launcher = False  # `baton serve` or `baton up` has workers that have yet to join
        self._wait_for_worker_s = config.router.wait_for_worker_s
        self._send = send
        self._on_end = on_end
        self._tag = secrets.randbits(23)
        self._ids = count((self._tag << m.ID_BITS) + 1)
        self._requests: dict[int, Request] = {}
        self._prompt_hashes: WeakValueDictionary[tuple[object, ...], BlockHashes] = WeakValueDictionary()
        self._handoffs = Handoffs(self.members, send, self._ids)
        self._streams = Streams()
        self._round = Round()
        self._stranded: dict[Request, float] = {}  # without a decode worker, until this time
        self._decisions: deque[Served] = deque(maxlen=16)

    async def generate(self, generation: Generation, read: Callable[[Update], T | None]) -> AsyncGenerator[T]:
        request = self._new_request(generation)
        for block in range(_BLOCKS_HASHED_AT_ONCE, request.hashes.full_blocks, _BLOCKS_HASHED_AT_ONCE):
            request.hashes[block]
            await asyncio.sleep(0)
        self._place(request)
        reader = Reader(request, read)
        request.on_news = partial(self._round.add, reader)
        try:
            while True:
                yield await reader.next()
        finally:
            request.on_news = None
            self.cancel(request)

    def submit(self, generation: Generation, hashes: Sequence[bytes] = ()) -> Request:
        """`hashes` are those of the prompt's blocks, if the caller has them."""
        request = self._new_request(generation)
        if hashes:
            request.hashes.adopt(hashes)
        self._place(request)
        return request

    def cancel(self, request: Request) -> None:
        if request.decode:
            self._send(request.decode.link, m.Cancel(request.id))
        self._end(request)

    def set_policy(self, policy: PolicyConfig) -> None:
        try:
            self._policy = load_policy(policy)
        except ConfigError as error:
            logger.error("kept the policy as it was: %s", error)

    def limits(self) -> Limits:
        decoders = self._decoders()
        return Limits(decoders[0].info.vocab_size, max(member.max_length for member in decoders))

    def trouble(self) -> str | None:
        return self.members.trouble() or ("the cluster is still starting" if self.awaits_launcher else None)

    def decisions(self) -> list[Served]:
        return list(self._decisions)

    def workers(self) -> list[WorkerStatus]:
        return self.members.statuses()

    def tick(self) -> None:
        """Call it a few times a second."""
        for request, deadline in list(self._stranded.items()):
            if self._clock() > deadline:
                self._end(request, UnavailableError("the decode worker was lost, and no other took the request"))
        for member in self.members.by_link.values():
            if member.draining and not member.requests:
                self._send(member.link, m.Drained())

    def on_message(self, link: bytes, message: m.ToRouter) -> None:
        if isinstance(message, m.Tokens):  # nearly all are, and a class pattern is slow
            if request := self._requests.get(message.request):
                self._on_tokens(request, message)
            return
        member = self.members.by_link.get(link)
        match message:
            case m.Loading():
                self.members.loading[link] = message
            case m.Register():
                self._on_register(link, message)
            case m.Status() if member:
                member.report(message, self._tag)
            case m.Present() if member:
                member.unanswered -= 1
            case m.Draining() if member:
                member.draining = True
            case m.CacheEvents() if member:
                if self.members.index.apply(member.id, message):
                    logger.warning("cache events from %s were lost; asking for a snapshot", member.id)
                    self._send(link, m.SendSnapshot())
            case m.Admitted(request_id) if request := self._requests.get(request_id):
                self._on_admitted(request, message)
            case m.Offer() | m.Acknowledge() | m.Borrow() | m.PullEnded():
                self._handoffs.relay(message)
            case m.HandoffDone(request_id, size) if request := self._requests.get(request_id):
                self._on_handoff_done(request, size)
            case m.HandoffFailed(request_id, reason) if request := self._requests.get(request_id):
                self._handoffs.end(request)
                self._fall_back(request, reason)
            case m.GrammarFailed(key, reason) if request := self._requests.get(key) or self._handoffs.requests.get(key):
                request.fail(RequestError("response_format", f"the grammar could not be followed: {reason}"))
                self.cancel(request)

    def on_link_lost(self, link: bytes) -> None:
        self.members.loading.pop(link, None)
        member = self.members.by_link.get(link)
        if member is None:
            return
        logger.log(logging.INFO if member.draining else logging.WARNING, "%s has gone", member.id)
        self.members.remove(member)
        for other in self.members.by_link.values():
            other.unanswered += 1
            self._send(other.link, m.RollCall())
        for peer in self.members.of_role("decode" if member.role == "prefill" else "prefill"):
            self._send(peer.link, m.PeerLeft(member.id))
        # One that never answered was dead before it was sent the requests of the last loss, as when a node fails.
        counts = not member.draining and not member.unanswered
        for request in list(self._requests.values()):
            if member not in request.workers:
                continue
            if counts and request.count_loss(member) >= _MAX_WORKERS_LOST:
                request.fail(UnavailableError(f"{_MAX_WORKERS_LOST} workers were lost while serving this request"))
                self.cancel(request)
            elif request.decode is member:
                self._migrate(request)
            else:
                self._handoffs.end(request)
                self._start_handoff(request, "prefill_worker_lost")
        self._place_stranded()

    def _on_register(self, link: bytes, info: m.Register) -> None:
        self.on_link_lost(link)
        for stale in [member for member in self.members.by_link.values() if member.id == info.identity.id]:
            self.on_link_lost(stale.link)
        if objection := self.members.objection(info):
            logger.error("refused %s: %s", info.identity.id, objection)
            self._send(link, m.Refuse(objection))
            return
        joined = self.members.add(link, info)
        logger.info("%s joined", joined.id)
        for peer in self.members.of_role("decode" if joined.role == "prefill" else "prefill"):
            prefill, decode = (joined, peer) if joined.role == "prefill" else (peer, joined)
            self._send(decode.link, m.PeerJoined(prefill.id, prefill.info.endpoint))
        self._place_stranded()

    def _decoders(self) -> list[Member]:
        if decoders := self.members.serving("decode"):
            return decoders
        raise UnavailableError("no decode worker is ready")

    def _new_request(self, generation: Generation) -> Request:
        block_tokens = self._decoders()[0].info.cache_spec.block_tokens
        prompt, salt, images = generation.prompt, generation.cache_salt, generation.images
        # Choices have the same prompt object. The hashes refer to it, so its id is not reused while they are listed.
        key = id(prompt), block_tokens, salt, id(images)
        hashes = self._prompt_hashes.setdefault(key, BlockHashes(prompt, block_tokens, salt, images))
        return Request(generation, hashes, self._clock)

    def _place(self, request: Request) -> None:
        job = request.job
        length = job.prompt_length + job.sampling.max_tokens
        fitting = [member for member in self._decoders() if length <= member.max_length]
        if not fitting:
            limit = self.limits().max_length
            raise RequestError("max_tokens", f"prompt and reply need {length} tokens, and the limit is {limit}")
        # A request that has been accepted once is not turned away for load.
        candidates = [member for member in fitting if member.has_room or request.served.migrations]
        if not candidates:
            raise OverloadedError("every decode worker's queue is full")
        cached, known = self._cached(request, candidates[0]), len(job.tokens)
        decode = choose_decode(candidates, known, cached)
        request.id, request.decode, request.admission = next(self._ids), decode, None
        request.predicted_cached = have = cached.on(decode.id)
        request.served.decode_worker = decode.id
        request.rule = self._rule(request, decode, cached)
        bypass = request.rule.bypass
        if bypass is None or bypass.applies(known, have):
            self.members.assign(decode, request.id, known - have, request.blocks_from(have))
        else:
            self.members.assign(decode, request.id, 0, [])
        self._requests[request.id] = request
        self._streams.add(decode, request)
        self._send(decode.link, m.Generate(request.id, job, bypass, request.rule.chunk_tokens))

    def _cached(self, request: Request, decode: Member) -> Cached:
        job, spec = request.job, decode.info.cache_spec
        return self.members.index.cached_tokens(spec, request.hashes, len(job.tokens), job.prompt_length)

    def _rule(self, request: Request, decode: Member, cached: Cached) -> Rule:
        job, settings = request.job, self._policy.settings
        if job.sampling.prompt_logprobs is not None:
            return Rule(None, "prompt_logprobs")
        if not (prefillers := self.members.prefillers(decode, job)):
            return Rule(None, "always_local" if settings.type == "always_local" else "no_prefill_worker")
        length, have = len(job.tokens), request.predicted_cached
        choice = choose_prefill(prefillers, length, cached, decode, have, settings)
        seen = situation(length, length - have, decode, choice, lambda: self._streams.describe(decode))
        rule, served = self._policy.rule(seen), request.served
        if not request.reply:
            served.local_limit = rule.limit
            served.estimated_local_s, served.estimated_remote_s = seen.local_s(rule.chunk_tokens), seen.remote_s()
        return rule

    def _unplace(self, request: Request) -> None:
        if request.decode:
            self._handoffs.end(request)
            del self._requests[request.id]
            self._streams.remove(request.decode, request)
            self.members.release(request.decode, request.id)
            request.decode = None

    def _end(self, request: Request, error: BatonError | None = None) -> None:
        if "ended" not in request.times:
            request.mark("ended")
            self._unplace(request)
            self._stranded.pop(request, None)
            if error:
                request.fail(error)
            metrics.count_end(request)
            self._on_end(request)

    def _migrate(self, request: Request) -> None:
        """Sampling is keyed on position, so another worker continues from the tokens so far as this one would have."""
        self._unplace(request)
        request.extend_job()
        request.served.migrations += 1
        self._stranded[request] = self._clock() + self._wait_for_worker_s

    def _place_stranded(self) -> None:
        for request in list(self._stranded):
            try:
                self._place(request)
            except (UnavailableError, RequestError):
                continue
            del self._stranded[request]
            metrics.MIGRATIONS.inc()

    def _on_admitted(self, request: Request, admitted: m.Admitted) -> None:
        if not request.admission and not request.reply:
            metrics.QUEUE.observe(request.mark("admitted") - request.times["routed"])
            if admitted.cached_tokens < request.predicted_cached and request.job.sampling.prompt_logprobs is None:
                metrics.MISPREDICTIONS.inc()
            request.cached_tokens = admitted.cached_tokens
            served = request.served
            served.uncached_tokens = request.job.prompt_length - admitted.cached_tokens
            served.route, served.prefill_worker = "local", None
            served.reason = request.rule.reason(served.uncached_tokens, is_local=admitted.wanted is None)
        request.admission = admitted
        if admitted.wanted is not None and request.decode:
            self.members.retract(request.decode, request.id)
            self._start_handoff(request, "no_prefill_worker")

    def _start_handoff(self, request: Request, reason_if_not: str) -> None:
        decode, admission = request.decode, request.admission
        assert decode and admission and admission.wanted is not None
        candidates = self.members.prefillers(decode, request.job)
        if not candidates:
            self._send(decode.link, m.RunLocally(request.id))
            self._fall_back(request, reason_if_not)
            return
        length, cached, settings = len(request.job.tokens), self._cached(request, decode), self._policy.settings
        choice = choose_prefill(candidates, length, cached, decode, admission.lendable, settings, request.rule.yields)
        self._handoffs.start(request, choice)
        if not request.reply:
            request.served.prefill_worker = choice.member.id

    def _on_handoff_done(self, request: Request, size: int) -> None:
        if not request.reply:
            request.served.route = "remote"
            metrics.TRANSFER.observe(request.mark("delivered") - request.mark("prefilled"))
        request.served.transferred_bytes += size
        metrics.TRANSFERRED_BYTES.inc(size)
        self._handoffs.end(request)

    def _fall_back(self, request: Request, reason: str) -> None:
        metrics.FAILED_HANDOFFS.labels(reason).inc()
        if not request.reply:
            request.served.reason, request.served.prefill_worker = reason, None

    def _on_tokens(self, request: Request, step: m.Tokens) -> None:
        now, sample = self._clock(), step.sample
        if request.reply:
            gap_s, steps = now - request.last_step, len(sample.tokens) - sample.accepted
            if steps > 1:
                gap_s /= steps
            metrics.INTER_TOKEN.observe(gap_s)
            request.stalls += gap_s * 1000 > self._policy.settings.gap_ms
        else:
            request.mark("prefilled")
            metrics.count_first_token(request, request.mark("first_token"))
            self._decisions.appendleft(request.served)
        if request.decode and request.id in request.decode.promises:
            self.members.retract(request.decode, request.id)
        if sample.drafted:
            metrics.count_round(sample)
        request.last_step = now
        request.add(step)
        if step.finish_reason:
            self._end(request)
