"""Each request's life cycle: place it, arrange its hand-off, relay its tokens, and move it if its worker leaves."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import TypeVar
from weakref import WeakValueDictionary

from baton import messages as m
from baton.cache.hashing import BlockHashes
from baton.config.schema import Config, PolicyConfig
from baton.errors import BatonError, ConfigError, RequestError, UnavailableError
from baton.router import metrics
from baton.router.admin import Admin
from baton.router.demand import Demand
from baton.router.generation import Generation, Limits, Planning, Served, Update, WorkerStatus
from baton.router.loans import Loans
from baton.router.members import Member, Members
from baton.router.placement import Placement
from baton.router.planner import Planner
from baton.router.policies import load_policy
from baton.router.reading import Delivery, Reader
from baton.router.request import Request
from baton.router.tier_readers import TierReaders
from baton.router.transfers import Send, Transfers

T = TypeVar("T")

logger = logging.getLogger(__name__)
# A request that was on this many workers when they died may be what killed them.
_MAX_WORKERS_LOST = 2
_BLOCKS_HASHED_AT_ONCE = 256  # a millisecond or two


class Router:
    """Knows workers by their links, and nothing of sockets. An error here ends one request or drops one worker."""

    def __init__(
        self,
        config: Config,
        send: Send,
        on_end: Callable[[Request], None] = lambda request: None,
        clock: Callable[[], float] = time.monotonic,
        *,
        tokenizer: str = "",
        tag: int | None = None,
    ) -> None:
        """`tokenizer` is the digest that workers must have."""
        self.members = Members(tokenizer)
        self.awaits_launcher = False  # `baton serve` or `baton up` has workers that have yet to join
        self._placement = Placement(self.members, config.policy)
        self._clock = clock
        self._wait_for_worker_s = config.router.wait_for_worker_s
        self._send = send
        self._on_end = on_end
        self._tag = secrets.randbits(23) if tag is None else tag
        self._ids = count((self._tag << m.ID_BITS) + 1)
        self._requests: dict[int, Request] = {}
        self._prompt_hashes: WeakValueDictionary[tuple[object, ...], BlockHashes] = WeakValueDictionary()
        self._transfers = Transfers(self.members, send, self._ids)
        self._loans = Loans(send, self._ids)
        self._tier_readers = TierReaders(self.members.index, send)
        self.admin = Admin(self.members, self._requests, send, self._ids)
        self.demand = Demand(self.members, config.planner.window_s)
        self.planner = Planner(config.planner, self.members, self.demand, self.admin, self._tag)
        self._delivery = Delivery()
        self._stranded: dict[Request, float] = {}  # without a decode worker, until this time
        self._decisions: deque[Served] = deque(maxlen=16)

    async def generate(self, generation: Generation, read: Callable[[Update], T | None]) -> AsyncGenerator[T]:
        request = self._new_request(generation)
        for block in range(_BLOCKS_HASHED_AT_ONCE, request.hashes.full_blocks, _BLOCKS_HASHED_AT_ONCE):
            request.hashes[block]
            await asyncio.sleep(0)
        self._place(request)
        reader = Reader(request, read)
        request.on_news = partial(self._delivery.add, reader)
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

    def cancel(self, request: Request, error: BatonError | None = None) -> None:
        if request.decode:
            self._send(request.decode.link, m.Cancel(request.id))
        self._end(request, error)

    def set_policy(self, policy: PolicyConfig) -> None:
        try:
            self._placement.policy = load_policy(policy)
        except ConfigError as error:
            logger.error("kept the policy as it was: %s", error)

    def limits(self) -> Limits:
        decoders = self.members.decoders()
        return Limits(decoders[0].info.vocab_size, max(member.max_length for member in decoders))

    def trouble(self) -> str | None:
        if not self.members.serving("decode"):
            return "no decode worker is ready"
        return "the cluster is still starting" if self.awaits_launcher else None

    def decisions(self) -> list[Served]:
        return list(self._decisions)

    def workers(self) -> list[WorkerStatus]:
        return self.members.statuses()

    def planning(self) -> Planning:
        return self.planner.describe()

    def tick(self) -> None:
        """Call it a few times a second."""
        for request, deadline in list(self._stranded.items()):
            if self._clock() > deadline:
                self._end(request, UnavailableError("the decode worker was lost, and no other took the request"))
        for member in [member for member in self.members.by_link.values() if member.draining]:
            self._move_streams(member)
            if not member.requests and not member.loans:
                self._send(member.link, m.Drained())
        self.admin.keep_a_decode_worker(self._clock())
        self.demand.measure(self._clock())
        if not self.awaits_launcher:
            self.planner.tick(self._clock())

    def on_message(self, link: bytes, message: m.ToRouter) -> None:
        request = None
        try:
            if type(message) is m.Tokens:  # nearly all are, and a class pattern is slow
                if request := self._requests.get(message.request):
                    self._on_tokens(request, message)
            elif (key := m.id_in(message)) is None:
                self._on_news_of_worker(link, message)
            elif request := self._requests.get(key):
                self._on_news_of_request(request, message)
            elif request := self._transfers.requests.get(key):
                if isinstance(message, m.GrammarFailed | m.Restored):
                    self._on_news_of_request(request, message)
                else:
                    self._transfers.relay(request, message)
            elif request := self._loans.requests.get(key):
                self._loans.relay(request, message)
        except Exception as error:
            if request:
                self._fail(request, error)
            else:
                logger.exception("dropping a worker whose %s could not be handled", type(message).__name__)
                self.drop(link, f"its {type(message).__name__} raised {error!r}")

    def drop(self, link: bytes, reason: str) -> None:
        self._send(link, m.Refuse(reason))
        self.on_link_lost(link)

    def on_link_lost(self, link: bytes) -> None:
        self.members.loading.pop(link, None)
        member = self.members.by_link.get(link)
        if member is None:
            return
        has_died = not member.draining
        logger.log(logging.WARNING if has_died else logging.INFO, "%s has gone", member.id)
        self._tier_readers.remove(member)
        self.members.remove(member)
        for other in self.members.by_link.values():
            other.unanswered += 1
            self._send(other.link, m.RollCall())
            self._send(other.link, m.PeerLeft(member.id))
        # A worker that missed the last roll call died with the one before, as when a node fails: no second loss.
        self._take_work_from(member, is_loss=has_died and not member.unanswered)

    def _take_work_from(self, member: Member, *, is_loss: bool) -> None:
        for request in [each for each in self._loans.requests.values() if each.loan and each.loan.source is member]:
            self._loans.withdraw(request)
        for request in [each for each in self._requests.values() if member in each.workers]:
            with self._guarding(request):
                if is_loss and request.count_loss(member) >= _MAX_WORKERS_LOST:
                    self.cancel(
                        request, UnavailableError(f"{_MAX_WORKERS_LOST} workers were lost while serving this request")
                    )
                elif request.decode is member:
                    self._migrate(request)
                else:
                    self._transfers.end_handoff(request)
                    self._start_handoff(request, "prefill_worker_lost")
        self._place_stranded()

    @contextmanager
    def _guarding(self, request: Request) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(request, error)

    def _fail(self, request: Request, error: Exception) -> None:
        logger.error("a request failed inside the router", exc_info=error)
        self.cancel(request, UnavailableError(f"the router failed while serving this request: {error!r}"))

    def _on_news_of_worker(self, link: bytes, message: m.ToRouter) -> None:
        member = self.members.by_link.get(link)
        match message:
            case m.Status() if member:
                member.report(message, self._tag)
                self._tier_readers.on_status(member)
            case m.TierEvents() if member:
                self._tier_readers.on_events(member, message)
            case m.CacheEvents() if member:
                if self.members.index.apply(member.id, message):
                    logger.warning("cache events from %s were lost; asking for a snapshot", member.id)
                    self._send(link, m.SendSnapshot())
            case m.Loading():
                self.members.loading[link] = message
            case m.Register() if member:
                self._on_role_changed(member, message)
            case m.Register():
                self._on_register(link, message)
            case m.Present() if member:
                member.unanswered -= 1
            case m.Draining() if member:
                for rank in self.members.ranks_of(member.id):  # so that no stream moves from one to another
                    rank.draining = True
                self._move_streams(member)
            case m.Flushed() if member:
                self.admin.on_flushed(member, message)

    def _on_news_of_request(self, request: Request, message: m.ToRouter) -> None:
        match message:
            case m.Admitted():
                self._on_admitted(request, message)
            case m.Restored(_, start, stop, None):
                metrics.RESTORED_TOKENS.inc(request.count_restored(start, stop))
            case m.Restored(_, start, stop, int(size)):
                self._loans.settle(request, stop - start, size)
            case m.Filled(_, size):
                self._on_handoff_done(request, size)
            case m.FillFailed(_, reason):
                self._transfers.end_handoff(request)
                self._fall_back(request, reason)
            case m.GrammarFailed(_, reason):
                self.cancel(request, RequestError("response_format", f"the grammar could not be followed: {reason}"))

    def _on_register(self, link: bytes, info: m.Register) -> None:
        self.members.loading.pop(link, None)
        for stale in [member for member in self.members.by_link.values() if member.id == info.identity.id]:
            self.on_link_lost(stale.link)
        if objection := self.members.objection(info):
            logger.error("refused %s: %s", info.identity.id, objection)
            self._send(link, m.Refuse(objection))
            return
        joined = self.members.add(link, info)
        logger.info("%s joined", joined.id)
        for peer in self.members.peers_of(joined):
            self._send(link, m.PeerJoined(peer.id, peer.info.endpoint, peer.role))
        self._welcome(joined)
        self.admin.keep_a_decode_worker(self._clock())
        self._place_stranded()

    def _on_role_changed(self, member: Member, info: m.Register) -> None:
        self._send(member.link, m.RouterGone(self._tag))  # it may yet take orders that were meant for its old role
        self.members.change_role(member, info)
        self._welcome(member)
        self._take_work_from(member, is_loss=False)
        self.admin.keep_a_decode_worker(self._clock())

    def _welcome(self, member: Member) -> None:
        self._send(member.link, m.Welcome(self._tag))
        for peer in self.members.peers_of(member):
            self._send(peer.link, m.PeerJoined(member.id, member.info.endpoint, member.role))

    def _move_streams(self, draining: Member) -> None:
        """Each goes when another worker has a place for it in its batch, so that it hardly pauses."""
        for request in [each for each in self._requests.values() if each.decode is draining and each.reply]:
            if any(
                not each.is_full and request.room_needed <= each.max_length for each in self.members.serving("decode")
            ):
                with self._guarding(request):
                    self._send(draining.link, m.Cancel(request.id))
                    self._migrate(request)
                self._place_stranded()

    def _new_request(self, generation: Generation) -> Request:
        block_tokens = self.members.decoders()[0].info.cache_spec.block_tokens
        prompt, salt, images = generation.prompt, generation.cache_salt, generation.images
        # Choices have the same prompt object. The hashes refer to it, so its id is not reused while they are listed.
        key = id(prompt), block_tokens, salt, id(images)
        hashes = self._prompt_hashes.setdefault(key, BlockHashes(prompt, block_tokens, salt, images))
        return Request(generation, hashes, self.members.model_number, self._clock)

    def _place(self, request: Request) -> None:
        if request.model_number != self.members.model_number:
            raise UnavailableError(f"the model was replaced while serving this request: {self.members.model_change}")
        lender = self._placement.place(request, next(self._ids))
        self._requests[request.id], decode, rule = request, request.decode, request.rule
        assert decode
        loan = self._loans.offer(request, *lender) if lender else None
        pace = None if decode.status.pace else self.members.any_pace()
        try:
            self._send(decode.link, m.Generate(request.id, request.job, rule.bypass, rule.chunk_tokens, loan, pace))
        except Exception:  # it could not be encoded
            self._unplace(request)
            raise

    def _unplace(self, request: Request) -> None:
        if request.decode:
            self._transfers.end_handoff(request)
            self._loans.end(request)
            del self._requests[request.id]
            self._placement.remove(request, request.decode)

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
        has_generated = request.job.prompt_length + len(request.reply) > len(request.job.tokens)
        request.left = request.decode if has_generated else request.left
        self._unplace(request)
        request.extend_job()
        request.served.migrations += 1
        self._stranded[request] = self._clock() + self._wait_for_worker_s

    def _place_stranded(self) -> None:
        for request in list(self._stranded):
            with self._guarding(request), suppress(RequestError):  # a worker with more room may yet come
                try:
                    self._place(request)
                except UnavailableError as error:
                    if request.model_number != self.members.model_number:
                        self._end(request, error)
                else:
                    del self._stranded[request]
                    metrics.MIGRATIONS.inc()

    def _on_admitted(self, request: Request, admitted: m.Admitted) -> None:
        self._loans.end(request, "unused")
        if not request.admission and not request.reply:
            metrics.QUEUE.observe(request.mark("admitted") - request.times["routed"])
            if admitted.cached_tokens < request.predicted_cached and request.job.sampling.prompt_logprobs is None:
                metrics.MISPREDICTIONS.inc()
            request.cached_tokens = max(0, admitted.cached_tokens - request.borrowed_tokens)
            served = request.served
            served.uncached_tokens = request.job.prompt_length - admitted.cached_tokens
            served.route, served.prefill_worker = "local", None
            served.reason = request.rule.reason(served.uncached_tokens, is_local=admitted.wanted is None)
        request.admission = admitted
        if admitted.wanted is not None:
            self._start_handoff(request, "no_prefill_worker")

    def _start_handoff(self, request: Request, reason_if_not: str) -> None:
        assert request.decode
        if choice := self._placement.prefill_worker(request):
            self._transfers.start_handoff(request, choice)
            if not request.reply:
                request.served.prefill_worker = choice.member.id
        else:
            self._send(request.decode.link, m.Compute(request.id))
            self._fall_back(request, reason_if_not)

    def _on_handoff_done(self, request: Request, size: int) -> None:
        if not request.reply:
            request.served.route = "remote"
            metrics.TRANSFER.observe(request.mark("delivered") - request.mark("prefilled"))
        request.served.transferred_bytes += size
        metrics.TRANSFERRED_BYTES.inc(size)
        self._transfers.end_handoff(request)

    def _fall_back(self, request: Request, reason: str) -> None:
        metrics.FAILED_HANDOFFS.labels(reason).inc()
        if not request.reply:
            request.served.reason, request.served.prefill_worker = reason, None

    def _on_tokens(self, request: Request, step: m.Tokens) -> None:
        now, sample, decode = self._clock(), step.sample, request.decode
        if request.reply:
            gap_s = now - request.last_step
            if (steps := len(sample.tokens) - sample.accepted) > 1:
                gap_s /= steps
            metrics.INTER_TOKEN.observe(gap_s)
            if gap_s * 1000 > self._placement.policy.settings.gap_ms:
                request.stalls += 1
            if decode and request.id in decode.promises:  # a worker publishes filled blocks behind their first step
                self.members.retract(decode, request.id)
        else:
            request.mark("prefilled")
            metrics.count_first_token(request, request.mark("first_token"))
            self._decisions.appendleft(request.served)
        if sample.drafted:
            metrics.count_round(sample)
        request.last_step = now
        if not step.finish_reason:
            request.add(step)
        elif step.finish_reason == "length" and decode and self._has_room_elsewhere(request, decode):
            step.finish_reason = None
            request.add(step)
            self._migrate(request)
            self._place_stranded()
        else:
            request.add(step)
            self._end(request)

    def _has_room_elsewhere(self, request: Request, decode: Member) -> bool:
        """Whether it is only this worker's pool that ends the reply."""
        wanted = request.job.prompt_length + request.job.sampling.max_tokens
        return wanted > decode.max_length and any(
            each.max_length > decode.max_length for each in self.members.serving("decode")
        )
