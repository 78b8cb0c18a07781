"""Chooses a request's workers, and asks the policy for the rule that decides its route."""

from baton.config.schema import PolicyConfig
from baton.errors import OverloadedError, RequestError
from baton.router.choice import PrefillChoice, choose_decode, choose_prefill, situation
from baton.router.index import Cached
from baton.router.members import Member, Members
from baton.router.policies import load_policy
from baton.router.policy import Rule
from baton.router.request import Request
from baton.router.streams import Streams


class Placement:
    def __init__(self, members: Members, policy: PolicyConfig) -> None:
        self.policy = load_policy(policy)
        self._members = members
        self._streams = Streams()

    def place(self, request: Request, request_id: int) -> Member:
        """Give the request a decode worker and a rule. If this raises, nothing has changed."""
        candidates = self._candidates(request)
        cached, known = self._cached(request, candidates[0]), len(request.job.tokens)
        decode = choose_decode(candidates, known, cached)
        request.predicted_cached = have = cached.on(decode.id)
        request.rule = self._rule(request, decode, cached)
        request.id, request.decode, request.admission = request_id, decode, None
        request.served.decode_worker = decode.id
        is_local = request.rule.bypass is None or request.rule.bypass.applies(known, have)
        self._members.assign(decode, request_id, known - have if is_local else 0, request.blocks_from(have))
        self._streams.add(decode, request)
        return decode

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
        cached, settings = self._cached(request, decode), self.policy.settings
        return choose_prefill(
            candidates, len(job.tokens), cached, decode, admission.lendable, settings, request.rule.yields
        )

    def _candidates(self, request: Request) -> list[Member]:
        job, decoders = request.job, self._members.decoders()
        length = len(job.tokens) + 1 if request.generation.open_ended else job.prompt_length + job.sampling.max_tokens
        if not (fitting := [member for member in decoders if length <= member.max_length]):
            limit = max(member.max_length for member in decoders)
            raise RequestError("max_tokens", f"prompt and reply need {length} tokens, and the limit is {limit}")
        # A request that has been accepted once is not turned away for load.
        if not (candidates := [member for member in fitting if member.has_room or request.served.migrations]):
            raise OverloadedError("every decode worker's queue is full")
        return candidates

    def _cached(self, request: Request, decode: Member) -> Cached:
        job, spec = request.job, decode.info.cache_spec
        return self._members.index.cached_tokens(spec, request.hashes, len(job.tokens), job.prompt_length)

    def _rule(self, request: Request, decode: Member, cached: Cached) -> Rule:
        job, settings = request.job, self.policy.settings
        if job.sampling.prompt_logprobs is not None:
            return Rule(None, "prompt_logprobs")
        if not (prefillers := self._members.prefillers(decode, job)):
            return Rule(None, "always_local" if settings.type == "always_local" else "no_prefill_worker")
        length, have = len(job.tokens), request.predicted_cached
        choice = choose_prefill(prefillers, length, cached, decode, have, settings)
        seen = situation(length, length - have, decode, choice, lambda: self._streams.describe(decode))
        rule, served = self.policy.rule(seen), request.served
        if not request.reply:
            served.local_limit = rule.limit
            served.estimated_local_s, served.estimated_remote_s = seen.local_s(rule.chunk_tokens), seen.remote_s()
        return rule
