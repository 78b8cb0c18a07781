"""What routers and workers say to each other. A frame is a MessagePack list of these, in order.

A request id names one placement on a decode worker. A transfer id names one attempt to move blocks; a prefill worker
knows its sequence by that of the hand-off, so there it also serves as the request id. Neither is reused, so a message
that names an unknown one is late, and is ignored. An id's high bits are its router's random tag.
"""

from array import array
from collections.abc import Sequence

import xxhash
from msgspec import Raw, Struct, msgpack, structs

from baton.cache.manager import BlockIndices, BlockNames
from baton.cache.matching import Match
from baton.cache.spec import CacheSpec
from baton.config.schema import Role
from baton.images import Image
from baton.sampling import FinishReason, Logprobs, Sample, Sampling

ID_BITS = 40
TOKENIZER = "the tokenizer"  # the one key of a worker's fingerprint that a router has too


class Message(Struct, tag=True, array_like=True):
    pass


class Identity(Struct, frozen=True):
    id: str
    role: Role
    host: str
    pid: int


def worker_of(member_id: str) -> str:
    """Under attention DP each rank registers by itself, as `worker.rank`. They all end together."""
    return member_id.partition(".")[0]


class Endpoint(Struct, frozen=True):
    """What NIXL needs to read a worker's staging buffer."""

    metadata: bytes
    address: int
    parcel_bytes: int
    gpu: int | None
    others: tuple["Endpoint", ...] = ()  # those of the ranks after the first, if several share the worker's cache


class Job(Struct):
    tokens: Sequence[int]  # the prompt, and whatever an earlier worker generated
    prompt_length: int
    sampling: Sampling
    cache_salt: str = ""
    images: tuple[Image, ...] = ()
    priority: int = 0  # lower is sooner
    repeats: tuple[str, ...] = ()  # only on the wire: the fields that are left out; see baton.job_repeats


class Bypass(Struct, frozen=True):
    """Which prompts a worker computes itself, rather than wait for a fill."""

    limit: int  # the longest uncached suffix
    needs_match: bool = False

    def applies(self, length: int, cached: int) -> bool:
        return length - cached <= self.limit and (cached > 0 or not self.needs_match)


class Pace(Struct, frozen=True, array_like=True):
    """How long a worker's steps take when they hold prompt tokens. Each term is in seconds."""

    step_s: float
    token_s: float  # for each prompt token
    pair_s: float  # and for each position before it
    decode_s: float  # for each sequence that decodes in the same step, with its drafts
    error: float = 0.0  # by how much this has been off lately, as a share
    shortest_s: float = 0.0  # of the steps measured that also sampled; below it the terms are a guess

    def token_s_at(self, position: float) -> float:
        return self.token_s + self.pair_s * position


class Pull(Struct, frozen=True):
    """An invitation to fetch the state at `position` from the decode worker, and compute only the rest."""

    position: int
    limit: int  # with an uncached suffix of at most this, it is not worth it


class Loan(Struct, frozen=True):
    """An invitation to a decode worker, to fetch the prefix that another worker has cached."""

    transfer: int
    peer: str
    match: Match


class TierStatus(Struct, frozen=True):
    """A worker's host memory or its folder. The counts are since the worker started."""

    store: str  # the same for all workers that share it
    blocks: int
    used_bytes: int
    read_bytes: int
    written_bytes: int
    failures: dict[str, int]  # by reason


# Between the two workers of a transfer, by way of the router.


class Offer(Message):
    """A packed parcel: one segment of whole blocks for each group in `blocks`, in that order."""

    transfer: int
    part: int
    blocks: BlockIndices
    checksums: list[int]  # of each segment, and then of the header
    offset: int  # in the sender's staging buffer
    last: bool
    first_token: Sample | None  # on the last parcel, if the hand-off reaches the last token
    packing_s: float = 0.0  # on the last parcel: since the end of the prefill

    def header_checksum(self) -> int:
        return xxhash.xxh3_64_intdigest(encode(structs.replace(self, checksums=[])))


class Acknowledge(Message):
    transfer: int
    part: int


class NotLent(Message):
    transfer: int


# From a worker to the router.


class Loading(Message):
    identity: Identity
    activity: str


class Register(Message, tag="Register/3"):
    """Its tag ends in the protocol's version. Raise that when a message changes, so that versions never pair."""

    identity: Identity
    fingerprint: dict[str, str]
    cache_spec: CacheSpec
    vocab_size: int
    max_length: int
    max_running: int
    max_waiting: int
    endpoint: Endpoint
    step_tokens: int = 8192
    epoch: int = 0  # how many times its role has changed
    why_role_is_fixed: str = ""


class CacheEvents(Message):
    """Numbered one after another. A snapshot replaces all that came before."""

    number: int
    snapshot: bool
    stored: dict[str, list[bytes]]
    evicted: dict[str, list[bytes]]


class TierEvents(Message):
    """What a tier has gained or lost, once a router has sent `ReportTier`."""

    store: str
    group: str
    hashes: list[bytes]
    are_stored: bool


class Status(Message):
    blocks_pinned: int = 0
    cache_usage: float = 0.0
    waiting: int = 0
    running: int = 0
    preemptions: int = 0
    links: dict[str, float] = {}  # bytes a second from each peer; 0 while the link is broken
    queued_tokens: int = 0  # of prompts that it has yet to compute
    decode_step_s: float = 0.0
    pace: Pace | None = None
    newest: dict[int, int] = {}  # for each router's tag: the last request or transfer that these figures include
    yielding_tokens: int = 0  # the part of `queued_tokens` that lets other prompts go first
    working_bytes: int = 0
    late_kernels: int = 0
    filling: int = 0  # those of the waiting and running that need blocks from elsewhere, and take no place in the batch
    prompt_s: float = 0.0  # the time that it has spent on prompts since it started
    tiers: dict[str, TierStatus] = {}  # by name
    restore_byte_s: float = 0.0  # how long its slowest tier takes over a byte; 0 until measured


class Present(Message):
    """The answer to a `RollCall`."""


class Draining(Message):
    pass


class Admitted(Message):
    request: int
    cached_tokens: int
    wanted: BlockIndices | None  # set if the bypass does not apply: the worker now waits for these blocks
    position: int  # whose state those blocks hold
    lendable: int = 0  # the prefix whose state a prefill worker could pull


class Borrow(Message):
    """The blocks of a `Loan` that the worker lacks."""

    transfer: int
    wanted: BlockIndices


class Restored(Message):
    """A match has grown from `start` tokens to `stop`. The two are equal if the attempt failed."""

    request: int
    start: int
    stop: int
    borrowed_bytes: int | None  # None if the blocks came from the worker's own tiers


class Flushed(Message):
    order: int
    error: str


class Tokens(Message, gc=False):
    request: int
    sample: Sample
    finish_reason: FinishReason | None
    prompt_logprobs: list[Logprobs] = []


class GrammarFailed(Message):
    request: int
    reason: str


class Filled(Message):
    request: int
    transferred_bytes: int


class FillFailed(Message):
    """The worker has given the transfer up, and computes the blocks itself."""

    request: int
    reason: str


# From the router to a worker.


class Ping(Message):
    pass


class Welcome(Message):
    """The answer to `Register`."""

    tag: int


class RollCall(Message):
    """A worker has been lost. Those that do not answer may have gone with it."""


class Refuse(Message):
    reason: str


class TakeRole(Message):
    role: Role
    epoch: int  # as the worker registered it. It ignores the order if another router's has come first


class Drain(Message):
    """Do as after SIGTERM."""


class Flush(Message):
    """Empty the prefix cache and the tiers."""

    order: int


class Drained(Message):
    """The draining worker has no request left, and will get none."""


class RouterGone(Message):
    """Drop that router's requests. A worker also tells itself so, when it loses the connection."""

    tag: int


class SendSnapshot(Message):
    pass


class ReportTier(Message):
    """Send all that the tier holds, and from then on its changes. A router asks one of the workers that share it."""

    store: str


class PeerJoined(Message):
    peer: str
    endpoint: Endpoint
    role: Role


class PeerLeft(Message):
    peer: str


class Generate(Message):
    request: int
    job: Job
    bypass: Bypass | None  # None computes any prompt
    chunk_tokens: int | None = None  # the most of the prompt in a step, while the worker has other requests
    loan: Loan | None = None
    pace: Pace | None = None  # another worker's, if this one has none


class Expect(Message):
    """Parcels for this request will come under this transfer id, in place of any earlier one."""

    request: int
    transfer: int
    peer: str


class Compute(Message):
    """No source will fill this request's blocks."""

    request: int


class Cancel(Message):
    request: int  # or a transfer id, to its sender


class Lend(Message):
    """Offer these cached blocks."""

    transfer: int
    hashes: BlockNames
    parcel_bytes: int


class Prefill(Message):
    """Compute a job up to `position`, and offer the wanted blocks."""

    transfer: int
    job: Job
    position: int
    wanted: BlockIndices
    peer: str
    parcel_bytes: int  # the most that the receiver can take at once
    pull: Pull | None = None
    yields: bool = False  # to prompts that do not


ToRouter = (
    Loading
    | Register
    | CacheEvents
    | TierEvents
    | Status
    | Present
    | Draining
    | Admitted
    | Borrow
    | Restored
    | Flushed
    | Tokens
    | GrammarFailed
    | Filled
    | FillFailed
    | NotLent
    | Offer
    | Acknowledge
)
ToWorker = (
    Ping
    | Welcome
    | RollCall
    | Refuse
    | TakeRole
    | Drain
    | Flush
    | Drained
    | RouterGone
    | SendSnapshot
    | ReportTier
    | PeerJoined
    | PeerLeft
    | Generate
    | Expect
    | Compute
    | Cancel
    | Lend
    | NotLent
    | Prefill
    | Offer
    | Acknowledge
)


def id_in(message: ToRouter) -> int | None:
    """The request or transfer that a message is about, if it is about one."""
    return getattr(message, "request", None) or getattr(message, "transfer", None)


def router_tag(message: ToRouter) -> int | None:
    """Of the router that a message is for; None if it is for all."""
    key = id_in(message)
    return key and key >> ID_BITS


def _pack_token_ids(tokens: "array[int]") -> Raw:
    """A MessagePack list of 32-bit integers. `tolist` would make an object of each id, at ten times the memory."""
    little_endian, packed = bytearray(tokens), bytearray(b"\xd2\0\0\0\0") * len(tokens)
    for byte in range(4):
        packed[4 - byte :: 5] = little_endian[byte::4]
    return Raw(b"\xdd" + len(tokens).to_bytes(4) + packed)


encode = msgpack.Encoder(enc_hook=_pack_token_ids).encode
decode_to_router = msgpack.Decoder(list[ToRouter]).decode
decode_to_worker = msgpack.Decoder(list[ToWorker]).decode
