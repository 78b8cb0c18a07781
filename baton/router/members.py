"""The workers that a router knows, and their load."""

import logging
from itertools import chain, count
from typing import Any

from msgspec.structs import replace

from baton import messages as m
from baton.config.schema import Role
from baton.errors import UnavailableError
from baton.router.generation import WorkerStatus
from baton.router.index import PrefixIndex
from baton.router.situation import Load

logger = logging.getLogger(__name__)
_BORROWED_PACE_ERROR = 0.1  # the other role's steps are of other sizes
_LEAST_RESTORE_COST = 0.1  # so that a prefix in a worker's pools is worth more than one in a tier


class Member:
    """A registered worker. Its load is what it last reported, plus what this router has sent it since."""

    def __init__(self, link: bytes, info: m.Register) -> None:
        self.link, self.info = link, info
        self.id, self.role = info.identity.id, info.identity.role
        self.max_length = info.max_length
        self.status = m.Status()
        self.siblings: list[Member] = []  # under attention DP, the worker's other ranks
        self.draining = False
        self.ordered_role: Role | None = None  # by this router, until it has registered with it
        self.unanswered = 0  # roll calls
        self.requests = 0  # from this router
        self.loans = 0  # likewise: prefixes that it is to lend
        self.last_chosen = 0
        self.unreported: dict[int, tuple[int, bool]] = {}  # by request or transfer id: tokens, and if they yield
        self.promises: dict[int, list[bytes]] = {}  # likewise: the blocks that it will compute
        spec = info.cache_spec
        histories = [group for group in spec.groups if group.retention == "history"]
        self.token_bytes = sum(map(spec.block_bytes, histories)) / spec.block_tokens
        self.window_bytes = sum(  # about what a transfer carries besides history
            spec.block_bytes(group) * (1 + spec.blocks_for(group.lookback))
            for group in spec.groups
            if group.retention == "window"
        )
        self.recount()

    def recount(self) -> None:
        """These are stored, since every decision reads them of every worker."""
        status, info = self.status, self.info
        self.load = max(self.requests, status.waiting + status.running + len(self.unreported))
        self.queued_tokens = status.queued_tokens + sum(tokens for tokens, _ in self.unreported.values())
        yielding = status.yielding_tokens + sum(tokens for tokens, yields in self.unreported.values() if yields)
        self.tokens_ahead = self.queued_tokens - max(0, yielding - info.step_tokens)  # a step of them may have begun
        self.is_full = self.load - status.filling >= info.max_running
        self.has_room = self.load < info.max_running + info.max_waiting

    def report(self, status: m.Status, tag: int) -> None:
        if status.links != self.status.links:
            self._log_link_changes(status.links)
        self.status = status
        if self.unreported:
            newest = status.newest.get(tag, 0)
            self.unreported = {key: work for key, work in self.unreported.items() if key > newest}
        self.recount()

    def _log_link_changes(self, links: dict[str, float]) -> None:
        for peer, speed in links.items():
            was_broken = self.status.links.get(peer) == 0
            if not speed and not was_broken:
                logger.warning("%s cannot read KV from %s; no hand-off goes that way until it can", self.id, peer)
            elif speed and was_broken:
                logger.info("%s can read KV from %s again", self.id, peer)

    def describe(self, peer: "Member") -> Load:
        info, status, pace = self.info, self.status, self.status.pace
        if not pace and (pace := peer.status.pace):
            pace = replace(pace, error=max(pace.error, _BORROWED_PACE_ERROR))
        tokens = self.tokens_ahead, self.queued_tokens, info.step_tokens
        siblings = tuple(min(max(0, each.load - each.filling), info.max_running) for each in self.siblings)
        return Load(self.load, info.max_running, *tokens, status.decode_step_s, pace, self.filling, siblings)

    @property
    def has_moved(self) -> bool:
        """Whether its role is not the one that it started in."""
        return self.info.epoch % 2 == 1

    @property
    def filling(self) -> int:
        return self.status.filling + sum(not work for work, _ in self.unreported.values())

    @property
    def restore_cost(self) -> float:
        """Of loading a token from its tiers, as a share of computing one. At 1, it does not load any."""
        pace, token_s = self.status.pace, self.status.restore_byte_s * self.token_bytes
        return min(1.0, max(_LEAST_RESTORE_COST, token_s / pace.token_s if pace and pace.token_s else 0))

    @property
    def transport(self) -> str:
        speeds = self.status.links.items()
        links = [f"{peer} {speed / 1e9:.2f} GB/s" if speed else f"{peer} unreachable" for peer, speed in speeds]
        return "nixl/ucx" + (f" ({', '.join(links)})" if links else "")

    def reaches(self, prefill: "Member") -> bool:
        return self.status.links.get(prefill.id) != 0


class Members:
    def __init__(self, tokenizer: str = "") -> None:
        self.model_number = 0  # counts the times that workers were replaced by those of another model
        self.model_change = ""  # what differed, the last time
        self._model: dict[str, str] = {}  # the fingerprints of all its workers, past and present, merged
        self._own = {m.TOKENIZER: tokenizer} if tokenizer else {}
        self.index = PrefixIndex()
        self.by_link: dict[bytes, Member] = {}
        self.loading: dict[bytes, m.Loading] = {}
        self._by_role: dict[Role, list[Member]] = {"prefill": [], "decode": []}
        self._choices = count(1)

    def of_role(self, role: Role) -> list[Member]:
        return self._by_role[role]

    def serving(self, role: Role) -> list[Member]:
        return [member for member in self.of_role(role) if not member.draining]

    def decoders(self) -> list[Member]:
        if decoders := self.serving("decode"):
            return decoders
        raise UnavailableError("no decode worker is ready")

    def peers_of(self, member: Member) -> list[Member]:
        return [each for each in self.by_link.values() if each is not member]

    def ranks_of(self, worker: str) -> list[Member]:
        """Under attention DP a worker has several. `worker` may be the id of one."""
        return [each for each in self.by_link.values() if m.worker_of(each.id) == m.worker_of(worker)]

    def any_pace(self) -> m.Pace | None:
        return next(filter(None, (each.status.pace for each in chain(*self._by_role.values()))), None)

    def prefillers(self, decode: Member, job: m.Job) -> list[Member]:
        """The prefill workers that could take this job, and that `decode` can read from."""
        length, prefills = len(job.tokens), self.of_role("prefill")
        able = [member for member in prefills if member.has_room and not member.draining and length < member.max_length]
        return list(filter(decode.reaches, able)) if 0 in decode.status.links.values() else able

    def objection(self, joining: m.Register) -> str:
        """Why this worker cannot serve here, if it cannot."""
        others = {"the router": self._own} | {each.id: each.info.fingerprint for each in self.by_link.values()}
        objections = (
            _differences(joining.fingerprint, theirs, "here", f"on {name}") for name, theirs in others.items()
        )
        return next(filter(None, objections), "")

    def add(self, link: bytes, info: m.Register) -> Member:
        if change := _differences(info.fingerprint, self._model, "now", "before"):
            logger.warning("%s serves another model than the workers before it: %s", info.identity.id, change)
            self.model_number, self.model_change = self.model_number + 1, change
            self._model = {key: value for each in self.by_link.values() for key, value in each.info.fingerprint.items()}
        self._model |= info.fingerprint
        member, worker = Member(link, info), m.worker_of(info.identity.id)
        member.siblings = [each for each in self.by_link.values() if m.worker_of(each.id) == worker]
        for sibling in member.siblings:
            sibling.siblings.append(member)
        self.by_link[link] = member
        self._by_role[member.role].append(member)
        self.index.add(member.id)
        return member

    def change_role(self, member: Member, info: m.Register) -> None:
        self._by_role[member.role].remove(member)
        member.info, member.role, member.ordered_role = info, info.identity.role, None
        member.status = replace(member.status, links={})
        self._by_role[member.role].append(member)
        member.recount()

    def remove(self, member: Member) -> None:
        del self.by_link[member.link]
        for sibling in member.siblings:
            sibling.siblings.remove(member)
        self._by_role[member.role].remove(member)
        self.index.remove(member.id)

    def assign(self, member: Member, key: int, tokens: int, blocks: list[bytes], *, yields: bool = False) -> None:
        """It is being sent a request or a transfer, for which it will compute these."""
        member.requests += 1
        member.last_chosen = next(self._choices)
        member.unreported[key], member.promises[key] = (tokens, yields), blocks
        member.recount()
        self.index.promise(member.id, blocks)

    def retract(self, member: Member, key: int) -> None:
        """The promised blocks have been computed, or will not be."""
        self.index.retract(member.id, member.promises.pop(key, []))

    def release(self, member: Member, key: int) -> None:
        self.retract(member, key)
        member.requests -= 1
        member.unreported.pop(key, None)
        member.recount()

    def statuses(self) -> list[WorkerStatus]:
        def status(who: m.Identity, **details: Any) -> WorkerStatus:
            return WorkerStatus(id=who.id, role=who.role, host=who.host, pid=who.pid, **details)

        ready = [
            status(
                member.info.identity,
                state="draining" if member.draining else "ready",
                requests=member.requests,
                blocks_pinned=member.status.blocks_pinned,
                transport=member.transport,
                links=member.status.links,
                cache_usage=member.status.cache_usage,
                tiers=member.status.tiers,
                rounds_state=member.info.cache_spec.rounds_state,
            )
            for member in self.by_link.values()
        ]
        loading = [
            status(each.identity, state="loading", requests=0, blocks_pinned=0, transport="", loading=each.activity)
            for each in self.loading.values()
        ]
        return sorted(ready + loading, key=lambda each: (each.role != "prefill", each.id))


def _differences(ours: dict[str, str], theirs: dict[str, str], here: str, there: str) -> str:
    """The first few, among the keys that both fingerprints have."""
    keys = [key for key, value in ours.items() if theirs.get(key, value) != value]
    more = [f"and {len(keys) - 3} more"] if len(keys) > 3 else []
    return "; ".join([f"{key} is {ours[key]} {here} and {theirs[key]} {there}" for key in keys[:3]] + more)
