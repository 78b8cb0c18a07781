"""What the front end asks of the router: token ids in, token ids out."""

from array import array
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Literal, Protocol, TypeVar

from msgspec import Struct

from baton.config.schema import Role
from baton.images import Image
from baton.messages import TierStatus
from baton.sampling import FinishReason, Logprobs, Sampling

T = TypeVar("T")


def compact(tokens: Iterable[int]) -> Sequence[int]:
    """A prompt is kept until its reply ends, in case it must move. A list would take ten times the memory."""
    return array("i", tokens)


class Generation(Struct, frozen=True):
    """One sequence to generate. Several choices are several generations."""

    prompt: Sequence[int]
    sampling: Sampling
    cache_salt: str = ""
    images: tuple[Image, ...] = ()
    request_id: str = ""  # as the client knows it
    traceparent: str = ""  # W3C trace context, unchecked
    priority: int = 0  # lower is sooner
    open_ended: bool = False  # max_tokens is only a bound: the reply may also end where the workers' room does


class Served(Struct, kw_only=True):
    """How a request was served: the `baton` object of a response."""

    route: Literal["local", "remote"] = "local"
    reason: str = ""
    uncached_tokens: int = 0
    transferred_bytes: int = 0
    prefill_worker: str | None = None
    decode_worker: str = ""
    migrations: int = 0
    acceptance_length: float | None = None
    pulled_bytes: int = 0  # from one worker's cache to another's
    restored_tokens: int = 0  # of the prompt, that either worker loaded from host memory or disk
    local_limit: int | None = None  # the longest uncached suffix that the policy would have run locally; None is any
    estimated_local_s: float | None = None  # to the first token by each route, once workers have measured their pace
    estimated_remote_s: float | None = None


class Update(Struct, gc=False):
    """The tokens that arrived since the last update. A stop token is included."""

    tokens: list[int]
    logprobs: list[Logprobs]  # one for each token if they were asked for, otherwise empty
    finish_reason: FinishReason | None
    served: Served
    cached_tokens: int  # prompt tokens that the decode worker had cached; transferred ones do not count
    prompt_logprobs: list[Logprobs] = []  # in the first update, if they were asked for


class Limits(Struct, frozen=True):
    vocab_size: int
    max_length: int  # prompt plus reply


class WorkerStatus(Struct, kw_only=True):
    """One entry of /v1/cluster."""

    id: str
    role: Role
    state: Literal["loading", "ready", "draining"]
    host: str
    pid: int
    requests: int
    blocks_pinned: int
    transport: str
    cache_usage: float = 0.0  # the share of its history pool that is pinned
    links: dict[str, float] = {}  # bytes a second from each peer; 0 while the link is broken
    loading: str | None = None  # what a loading worker is doing, such as "reading weights 40%"
    tiers: dict[str, TierStatus] = {}
    rounds_state: bool = False  # as in its CacheSpec


class Move(Struct, kw_only=True):
    """A change of role that the planner ordered."""

    worker: str
    role: Role
    reason: str


class Planning(Struct, kw_only=True):
    """The `planner` object of /v1/cluster."""

    enabled: bool = False
    demand: dict[Role, float] = {}  # how many workers of each role the load would keep full
    moves: list[Move] = []  # the latest that this router ordered, newest first


class Administration(Protocol):
    """Each returns the workers that obeyed, or raises UnknownWorkerError, ConflictError or UnavailableError."""

    async def set_role(self, worker: str, role: Role) -> list[str]: ...

    async def drain(self, worker: str) -> list[str]: ...

    async def flush(self) -> list[str]: ...


class Backend(Protocol):
    @property
    def admin(self) -> Administration: ...

    def generate(self, generation: Generation, read: Callable[[Update], T | None]) -> AsyncGenerator[T]:
        """Call `read` with each update, and yield what it returns unless that is None.

        `read` is called only while the generator is awaited, but not always from that task. Close the generator after
        the update with a finish reason, or sooner to cancel the request.

        Raises RequestError, OverloadedError or UnavailableError, the first two only before the first update.
        """

    def limits(self) -> Limits:
        """Raises UnavailableError until a decode worker is ready."""

    def trouble(self) -> str | None:
        """Why new requests should go to another cluster, if they should. It is what /ready says."""

    def workers(self) -> list[WorkerStatus]: ...

    def planning(self) -> Planning: ...

    def decisions(self) -> list[Served]:
        """How the latest requests were routed, newest first."""
