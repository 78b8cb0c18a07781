"""One request's state in the router."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from baton import messages as m
from baton.cache.hashing import BlockHashes
from baton.errors import BatonError
from baton.router.generation import Generation, Served, Update, compact
from baton.router.members import Member
from baton.router.policy import Rule
from baton.sampling import FinishReason


class Transfer(NamedTuple):
    id: int
    source: Member
    target: Member


class Request:
    def __init__(
        self, generation: Generation, hashes: BlockHashes, model_number: int, clock: Callable[[], float]
    ) -> None:
        prompt, salt, images = generation.prompt, generation.cache_salt, generation.images
        self.generation = generation
        self.model_number = model_number  # it stays with the weights and the cache format that it began on
        self.job = m.Job(prompt, len(prompt), generation.sampling, salt, images, generation.priority)
        self.hashes = hashes  # a request's choices share their prompt's
        self.reply: list[int] = []
        self.unread: Update | None = None  # it grows until it is taken, so a slow reader gets fewer and larger ones
        self.on_news: Callable[[], None] | None = None  # of tokens or an error
        self.served = Served()
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.error: BatonError | None = None
        self.times = {"routed": clock()}  # when each stage was first reached
        self.last_step = 0.0
        self.stalls = 0  # gaps longer than the policy's target
        self.left: Member | None = None  # the last worker that generated for it, once it has moved
        self._restored: list[range] = []
        self._losses = 0
        self._at_last_loss: list[str] = []
        # The current placement:
        self.id = 0
        self.decode: Member | None = None
        self.rule = Rule(None)
        self.predicted_cached = 0
        self.admission: m.Admitted | None = None
        self.handoff: Transfer | None = None
        self.pull: Transfer | None = None
        self.loan: Transfer | None = None
        self.borrowed_tokens = 0

        self._clock = clock
        self._block_tokens = hashes.block_tokens
        self._rounds = self._accepted = 0

    @property
    def tokens(self) -> list[int]:
        return [*self.generation.prompt, *self.reply]

    @property
    def room_needed(self) -> int:
        """On a decode worker, to go on."""
        job = self.job
        return job.prompt_length + (len(self.reply) + 1 if self.generation.open_ended else job.sampling.max_tokens)

    def count_restored(self, start: int, stop: int) -> int:
        """Returns how many prompt tokens that adds. Those that both workers load count once."""
        before, total, reached = self.served.restored_tokens, 0, 0
        self._restored.append(range(start, min(stop, self.job.prompt_length)))
        for span in sorted(self._restored, key=lambda span: span.start):
            total += max(0, span.stop - max(span.start, reached))
            reached = max(reached, span.stop)
        self.served.restored_tokens = total
        return total - before

    def extend_job(self) -> None:
        """So that another worker continues from the reply so far."""
        known = self.blocks_from(0)
        job = self.job = structs.replace(self.job, tokens=compact(self.tokens))
        self.hashes = BlockHashes(job.tokens, self._block_tokens, job.cache_salt, job.images)
        self.hashes.adopt(known)

    def blocks_from(self, position: int) -> list[bytes]:
        return self.hashes.span(position // self._block_tokens, self.hashes.full_blocks)

    @property
    def workers(self) -> list[Member]:
        return [member for member in (self.decode, self.handoff and self.handoff.source) if member]

    def count_loss(self, member: Member) -> int:
        """The losses so far. The two workers of one hand-off count once, since a failing node takes both."""
        if m.worker_of(member.id) not in self._at_last_loss:
            self._losses += 1
            self._at_last_loss = [m.worker_of(each.id) for each in self.workers]
        return self._losses

    def mark(self, stage: str, ago_s: float = 0.0) -> float:
        return self.times.setdefault(stage, self._clock() - ago_s)

    def add(self, step: m.Tokens) -> None:
        sample = step.sample
        self.reply += sample.tokens
        if (unread := self.unread) is None:
            self.unread = Update(
                sample.tokens,
                sample.logprobs,
                step.finish_reason,
                self.served,
                self.cached_tokens,
                step.prompt_logprobs,
            )
        else:
            unread.tokens += sample.tokens
            unread.logprobs += sample.logprobs
            unread.finish_reason = step.finish_reason
        if sample.drafted:
            self._rounds += 1
            self._accepted += sample.accepted
            self.served.acceptance_length = 1 + self._accepted / self._rounds
        self.finish_reason = step.finish_reason
        if self.on_news:
            self.on_news()

    def fail(self, error: BatonError) -> None:
        self.error = error
        if self.on_news:
            self.on_news()
