"""Chooses a request's workers, and asks the policy for the rule that decides its route."""

from itertools import repeat
from typing import NamedTuple

from baton.cache.matching import Match, match_prefix
from baton.config.schema import PolicyConfig
from baton.errors import OverloadedError, RequestError
from baton.router.choice import PrefillChoice, choose_decode, choose_prefill, is_worth_a_loan, situation
from baton.router.index import Cached
from baton.router.members import Member, Members
from baton.router.policies import load_policy
from baton.router.policy import Rule
from baton.router.request import Request
from baton.router.streams import Streams


class Lender(NamedTuple):
    member: Member
    match: Match


class _Held(NamedTuple):
    """How many tokens of a prompt each worker has."""

    pooled: Cached
    stored: Cached  # with its tiers
    worth: Cached  # the same, less what loading them costs


class Placement:
    def __init__(self, members: Members, policy: PolicyConfig) -> None:
        self.policy = load_policy(policy)
        self._members = members
        self._streams = Streams()

    def place(self, request: Request, request_id: int) -> Lender | None:
        """Give the request a decode worker and a rule. If this raises, nothing has changed.

        Returns the worker from which that one should fetch a prefix, if any.
        """
        candidates = self._candidates(request)
        held, known = self._held(request, candidates[0]), len(request.job.tokens)
        decode = choose_decode(candidates, known, held.worth)
        own = (held.stored if decode.restore_cost < 1 else held.pooled).on(decode.id)
        lender = self._lender(request, decode, held.pooled, own)
        request.predicted_cached = have = lender.match.cached if lender else own
        request.rule, on_prefill = self._rule(request, decode, held.worth)
        is_local = request.rule.bypass is None or request.rule.bypass.applies(known, have)
        if lender and not is_local and on_prefill >= have:  # the hand-off will bring it all
            lender, request.predicted_cached, have = None, own, own
        request.id, request.decode, request.admission, request.borrowed_tokens = request_id, decode, None, 0
        request.served.decode_worker = decode.id
        self._members.assign(decode, request_id, known - have if is_local else 0, request.blocks_from(own))
        self._streams.add(decode, request)
        return lender

    def remove(self, request: Request, decode: Member) -> None:
        self._streams.remove(decode, request)
        self._members.release(decode, request.id)
        request.decode = None

    def prefill_worker(self, request: Request) -> PrefillChoice | None:
        """For a request whose decode worker has reserved its blocks."""
        decode, admission, job = request.decode, request.admission, request.job
        assert decode and admission
        if not (candidates := self._members.prefillers(decode, job)):
            return None
        cached, settings = self._held(request, decode).worth, self.policy.settings
        return choose_prefill(
            candidates, len(job.tokens), cached, decode, admission.lendable, settings, request.rule.yields
        )

    def _candidates(self, request: Request) -> list[Member]:
        length, decoders = request.room_needed, self._members.decoders()
        if not (fitting := [member for member in decoders if length <= member.max_length]):
            limit = max(member.max_length for member in decoders)
            raise RequestError("max_tokens", f"prompt and reply need {length} tokens, and the limit is {limit}")
        # A request that has been accepted once is not turned away for load.
        if not (candidates := [member for member in fitting if member.has_room or request.served.migrations]):
            raise OverloadedError("every decode worker's queue is full")
        return candidates

    def _held(self, request: Request, decode: Member) -> _Held:
        job, index = request.job, self._members.index
        prompt = decode.info.cache_spec, request.hashes, len(job.tokens), job.prompt_length
        pooled = index.cached_tokens(*prompt)
        stored = index.cached_tokens(*prompt, with_tiers=True) if index.has_stored_blocks else pooled
        if stored == pooled:
            return _Held(pooled, pooled, pooled)
        worth = dict(pooled.others)
        for member in self._members.by_link.values():
            if gain := stored.on(member.id) - pooled.on(member.id):
                worth[member.id] = pooled.on(member.id) + int(gain * (1 - member.restore_cost))
        return _Held(pooled, stored, Cached(pooled.usual, worth))

    def _lender(self, request: Request, decode: Member, pooled: Cached, own: int) -> Lender | None:
        """The decode worker with the most, if that is worth fetching. A stream that moves always takes its blocks."""
        job, members, left = request.job, self._members, request.left
        prompt = decode.info.cache_spec, request.hashes, len(job.tokens), job.prompt_length
        if job.sampling.prompt_logprobs is not None and not request.reply:
            return None
        if left and left is not decode and members.by_link.get(left.link) is left:
            _, match = next(match_prefix(*prompt, lambda group, hashes: repeat(1, len(hashes))))  # the index may lag
            # Offered even where a tier has as much, since the worker may find that tier too slow to use.
            return Lender(left, match) if match.cached > pooled.on(decode.id) else None
        if max([pooled.usual, *pooled.others.values()]) <= own:
            return None
        peer = max(members.of_role("decode"), key=lambda each: pooled.on(each.id))
        match, pace = members.index.match_on(peer.id, *prompt), decode.status.pace or members.any_pace()
        is_worth_it = is_worth_a_loan(match.cached - own, peer, decode, pace, self.policy.settings)
        return Lender(peer, match) if is_worth_it else None

    def _rule(self, request: Request, decode: Member, cached: Cached) -> tuple[Rule, int]:
        """Also returns what the likely prefill worker has cached."""
        job, settings = request.job, self.policy.settings
        if job.sampling.prompt_logprobs is not None:
            return Rule(None, "prompt_logprobs"), 0
        if not (prefillers := self._members.prefillers(decode, job)):
            return Rule(None, "always_local" if settings.type == "always_local" else "no_prefill_worker"), 0
        length, have = len(job.tokens), request.predicted_cached
        choice = choose_prefill(prefillers, length, cached, decode, have, settings)
        seen = situation(length, length - have, decode, choice, lambda: self._streams.describe(decode))
        rule, served = self.policy.rule(seen), request.served
        if not request.reply:
            served.local_limit = rule.limit
            served.estimated_local_s, served.estimated_remote_s = seen.local_s(rule.chunk_tokens), seen.remote_s()
        return rule, choice.cached
