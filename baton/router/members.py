"""The workers that a router knows, and its choice among them."""

from dataclasses import dataclass, field
from itertools import count
from typing import Any

from baton import messages as m
from baton.cache.hashing import BlockHashes
from baton.config.schema import Role
from baton.router.generation import WorkerStatus
from baton.router.index import PrefixIndex

# A decode worker with the whole prompt cached wins until it has this many more requests than one with nothing.
_AFFINITY_REQUESTS = 16


@dataclass(eq=False)
class Member:
    """A registered worker."""

    link: bytes
    info: m.Register
    status: m.Status = field(default_factory=m.Status)
    draining: bool = False
    requests: int = 0
    queued_tokens: int = 0  # on a prefill worker: the uncached tokens of its requests, as predicted
    last_chosen: int = 0

    @property
    def id(self) -> str:
        return self.info.identity.id

    @property
    def role(self) -> Role:
        return self.info.identity.role

    @property
    def has_room(self) -> bool:
        return self.requests < self.info.max_running + self.info.max_waiting

    @property
    def transport(self) -> str:
        speeds = self.status.links.items()
        links = [f"{peer} {speed / 1e9:.2f} GB/s" if speed else f"{peer} unreachable" for peer, speed in speeds]
        return "nixl/ucx" + (f" ({', '.join(links)})" if links else "")

    def reaches(self, prefill: "Member") -> bool:
        return self.status.links.get(prefill.id) != 0


class Members:
    def __init__(self) -> None:
        self.index = PrefixIndex()
        self.by_link: dict[bytes, Member] = {}
        self.loading: dict[bytes, m.Loading] = {}
        self._choices = count(1)

    def of_role(self, role: Role) -> list[Member]:
        return [member for member in self.by_link.values() if member.role == role]

    def serving(self, role: Role) -> list[Member]:
        return [member for member in self.of_role(role) if not member.draining]

    def prefillers(self, decode: Member, job: m.Job) -> list[Member]:
        """The prefill workers that could take this job, and that `decode` can read from."""
        return [
            member
            for member in self.serving("prefill")
            if member.has_room and len(job.tokens) < member.info.max_length and decode.reaches(member)
        ]

    def trouble(self) -> str | None:
        decoders, prefillers = self.serving("decode"), self.serving("prefill")
        if not decoders:
            return "no decode worker is ready"
        if prefillers and not any(decode.reaches(prefill) for decode in decoders for prefill in prefillers):
            return "no decode worker can read from a prefill worker"
        return None

    def objection(self, joining: m.Register) -> str | None:
        """Why this worker cannot serve beside the others, if it cannot."""
        for member in self.by_link.values():
            theirs = member.info.fingerprint
            differences = [
                f"{key} is {value} here and {theirs[key]} on {member.id}"
                for key, value in joining.fingerprint.items()
                if theirs.get(key, value) != value
            ]
            if differences:
                more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
                return "; ".join(differences[:3]) + more
        return None

    def add(self, link: bytes, info: m.Register) -> Member:
        member = self.by_link[link] = Member(link, info)
        self.index.add(member.id)
        return member

    def remove(self, member: Member) -> None:
        del self.by_link[member.link]
        self.index.remove(member.id)

    def choose(self, candidates: list[Member], job: m.Job, hashes: BlockHashes) -> tuple[Member, int]:
        """The best of some workers of one role, and the tokens it is expected to lack. Ties take turns."""
        length, spec = len(job.tokens), candidates[0].info.cache_spec
        cached = self.index.cached_tokens(spec, hashes, length, job.prompt_length, [each.id for each in candidates])

        def cost(option: tuple[Member, int]) -> tuple[bool, float, int]:
            member, uncached = option
            if member.role == "prefill":
                return False, uncached + member.queued_tokens, member.last_chosen
            must_queue = member.requests >= member.info.max_running
            return must_queue, uncached / length + member.requests / _AFFINITY_REQUESTS, member.last_chosen

        chosen = min(zip(candidates, (length - tokens for tokens in cached), strict=True), key=cost)
        chosen[0].last_chosen = next(self._choices)
        return chosen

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
            )
            for member in self.by_link.values()
        ]
        loading = [
            status(each.identity, state="loading", requests=0, blocks_pinned=0, transport="", loading=each.activity)
            for each in self.loading.values()
        ]
        return sorted(ready + loading, key=lambda each: (each.role != "prefill", each.id))
