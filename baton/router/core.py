"""Each request's life cycle: place it, arrange its hand-off, relay its tokens, and move it if a worker is lost."""

import logging
import random
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from itertools import count

from baton import messages as m
from baton.config.schema import PolicyConfig
from baton.errors import OverloadedError, RequestError, UnavailableError
from baton.router import metrics
from baton.router.generation import Generation, Limits, Served, Update, WorkerStatus
from baton.router.members import Member, Members
from baton.router.policy import Rule, rule_for
from baton.router.request import Handoff, Request

logger = logging.getLogger(__name__)
Send = Callable[[bytes, m.ToWorker], None]
# A request that was on this many workers of a role when they died may be what killed them.
_MAX_WORKERS_LOST = 2


class Router:
    """Knows workers by their links, and nothing of sockets."""

    def __init__(self, policy: PolicyConfig, send: Send) -> None:
        self.policy = policy
        self.members = Members()
        self._send = send
        self._ids = count(random.getrandbits(62))
        self._requests: dict[int, Request] = {}
        self._transfers: dict[int, Request] = {}
        self._decisions: deque[Served] = deque(maxlen=16)

    async def generate(self, generation: Generation) -> AsyncGenerator[Update]:
        request = self.submit(generation)
        try:
            while True:
                update = await request.next_update()
                yield update
                if update.finish_reason:
                    return
        finally:
            self.cancel(request)

    def submit(self, generation: Generation) -> Request:
        request = Request(generation, self._decoders()[0].info.cache_spec.block_tokens)
        self._place(request)
        return request

    def cancel(self, request: Request) -> None:
        if request.decode:
            self._send(request.decode.link, m.Cancel(request.id))
            self._unplace(request)

    def limits(self) -> Limits:
        decoders = self._decoders()
        return Limits(decoders[0].info.vocab_size, max(member.info.max_length for member in decoders))

    def trouble(self) -> str | None:
        return None if self.members.of_role("decode") else "no decode worker is ready"

    def decisions(self) -> list[Served]:
        return list(self._decisions)

    def workers(self) -> list[WorkerStatus]:
        return self.members.statuses()

    def on_message(self, link: bytes, message: m.ToRouter) -> None:
        member = self.members.by_link.get(link)
        match message:
            case m.Token(request_id) if request := self._requests.get(request_id):
                self._on_token(request, message)
            case m.Loading():
                self.members.loading[link] = message
            case m.Register():
                self._on_register(link, message)
            case m.Status() if member:
                member.status = message
            case m.CacheEvents() if member:
                if self.members.index.apply(member.id, message):
                    logger.warning("cache events from %s were lost; asking for a snapshot", member.id)
                    self._send(link, m.SendSnapshot())
            case m.Admitted(request_id) if request := self._requests.get(request_id):
                self._on_admitted(request, message)
            case m.Offer(transfer) if (request := self._transfers.get(transfer)) and request.decode:
                self._send(request.decode.link, message)
            case m.Acknowledge(transfer) if (request := self._transfers.get(transfer)) and request.handoff:
                self._send(request.handoff.prefill.link, message)
            case m.HandoffDone(request_id, size) if request := self._requests.get(request_id):
                self._on_handoff_done(request, size)
            case m.HandoffFailed(request_id, reason) if request := self._requests.get(request_id):
                self._end_handoff(request)
                self._fall_back(request, reason)

    def on_link_lost(self, link: bytes) -> None:
        self.members.loading.pop(link, None)
        member = self.members.by_link.get(link)
        if member is None:
            return
        logger.warning("lost %s", member.id)
        self.members.remove(member)
        if member.role == "prefill":
            for decode in self.members.of_role("decode"):
                self._send(decode.link, m.PeerLeft(member.id))
        for request in list(self._requests.values()):
            if request.decode is member:
                self._migrate(request)
            elif request.handoff and request.handoff.prefill is member:
                self._end_handoff(request)
                request.prefills_lost += 1
                self._start_handoff(request)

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
        for decode in self.members.of_role("decode"):
            for prefill in self.members.of_role("prefill"):
                if joined in (decode, prefill):
                    self._send(decode.link, m.PeerJoined(prefill.id, prefill.info.endpoint))

    def _decoders(self) -> list[Member]:
        if decoders := self.members.of_role("decode"):
            return decoders
        raise UnavailableError("no decode worker is ready")

    def _prefillers(self, request: Request) -> list[Member]:
        length = len(request.job.tokens)
        return [each for each in self.members.of_role("prefill") if each.has_room and length < each.info.max_length]

    def _place(self, request: Request) -> None:
        job = request.job
        length = job.prompt_length + job.sampling.max_tokens
        fitting = [member for member in self._decoders() if length <= member.info.max_length]
        if not fitting:
            limit = self.limits().max_length
            raise RequestError("max_tokens", f"prompt and reply need {length} tokens, and the limit is {limit}")
        # A request that has been accepted once is not turned away for load.
        candidates = [member for member in fitting if member.has_room or request.served.migrations]
        if not candidates:
            raise OverloadedError("every decode worker's queue is full")
        decode, _ = self.members.choose(candidates, job, request.hashes)
        request.id, request.decode, request.admitted = next(self._ids), decode, False
        request.rule = rule_for(self.policy)
        if request.rule.local_limit is not None and not self._prefillers(request):
            request.rule = Rule(None, "no_prefill_worker")
        request.served.decode_worker = decode.id
        decode.requests += 1
        self._requests[request.id] = request
        self._send(decode.link, m.Generate(request.id, job, request.rule.local_limit))

    def _unplace(self, request: Request) -> None:
        assert request.decode is not None
        self._end_handoff(request)
        del self._requests[request.id]
        request.decode.requests -= 1
        request.decode = None

    def _migrate(self, request: Request) -> None:
        """Sampling is keyed on position, so another worker continues from the tokens so far as this one would have."""
        self._unplace(request)
        request.served.migrations += 1
        if request.served.migrations >= _MAX_WORKERS_LOST:
            request.fail(UnavailableError(f"{_MAX_WORKERS_LOST} decode workers were lost while serving this request"))
            return
        try:
            self._place(request)
        except (UnavailableError, RequestError):
            request.fail(UnavailableError("the decode worker was lost, and no other can take the request"))
        else:
            metrics.MIGRATIONS.inc()

    def _on_admitted(self, request: Request, admitted: m.Admitted) -> None:
        if not request.admitted and not request.has_output:
            request.cached_tokens = admitted.cached_tokens
            served = request.served
            served.uncached_tokens = request.job.prompt_length - admitted.cached_tokens
            served.route, served.prefill_worker = "local", None
            served.reason = request.rule.local_reason if admitted.wanted is None else request.rule.remote_reason
        request.admitted = True
        if admitted.wanted is not None:
            request.wanted = admitted.wanted
            self._start_handoff(request)

    def _start_handoff(self, request: Request) -> None:
        decode = request.decode
        assert decode is not None
        candidates = self._prefillers(request)
        if not candidates or request.prefills_lost >= _MAX_WORKERS_LOST:
            self._send(decode.link, m.RunLocally(request.id))
            self._fall_back(request, "prefill_worker_lost" if request.prefills_lost else "no_prefill_worker")
            return
        prefill, uncached = self.members.choose(candidates, request.job, request.hashes)
        transfer = next(self._ids)
        request.handoff = Handoff(transfer, prefill, uncached)
        prefill.requests += 1
        prefill.queued_tokens += uncached
        self._transfers[transfer] = request
        self._send(decode.link, m.Expect(request.id, transfer, prefill.id))
        parcel_bytes = decode.info.endpoint.parcel_bytes
        self._send(prefill.link, m.Prefill(transfer, request.job, request.wanted, decode.id, parcel_bytes))
        if not request.has_output:
            request.served.prefill_worker = prefill.id

    def _end_handoff(self, request: Request) -> None:
        if handoff := request.handoff:
            request.handoff = None
            del self._transfers[handoff.transfer]
            handoff.prefill.requests -= 1
            handoff.prefill.queued_tokens -= handoff.predicted_tokens
            self._send(handoff.prefill.link, m.CancelPrefill(handoff.transfer))

    def _on_handoff_done(self, request: Request, size: int) -> None:
        self._end_handoff(request)
        request.served.transferred_bytes += size
        metrics.TRANSFERRED_BYTES.inc(size)
        if not request.has_output:
            request.served.route = "remote"

    def _fall_back(self, request: Request, reason: str) -> None:
        metrics.FAILED_HANDOFFS.labels(reason).inc()
        if not request.has_output:
            request.served.reason, request.served.prefill_worker = reason, None

    def _on_token(self, request: Request, token: m.Token) -> None:
        now = time.monotonic()
        if request.has_output:
            metrics.INTER_TOKEN.observe(now - request.last_event)
        else:
            self._decisions.appendleft(request.served)
            metrics.FIRST_TOKEN.observe(now - request.last_event)
            metrics.UNCACHED_TOKENS.observe(request.served.uncached_tokens)
            metrics.REQUESTS.labels(request.served.route, request.served.reason).inc()
        request.last_event = now
        request.add(token)
        if token.finish_reason:
            self._unplace(request)
