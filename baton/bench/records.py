"""What became of each request, on a real clock or a simulated one."""

from array import array
from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct

Outcome = Literal["completed", "failed", "cancelled"]  # cancelled: still under way when the run was cut short


class Serving(Struct, frozen=True, kw_only=True):
    """From the `baton` object of a response."""

    route: str
    reason: str = ""
    uncached_tokens: int = 0
    transferred_bytes: int = 0
    prefill_worker: str | None = None
    decode_worker: str = ""
    migrations: int = 0
    acceptance_length: float | None = None


class Record(Struct, kw_only=True):
    """`arrival_s` counts from the start of the run, and the other times from `arrival_s`."""

    arrival_s: float
    prompt_tokens: int
    output_tokens: int = 0
    outcome: Outcome = "completed"
    error: str = ""
    cached_tokens: int | None = None  # None if the server does not say
    serving: Serving | None = None
    send_delay_s: float = 0.0  # how late the client was
    first_token_s: float | None = None
    p99_gap_s: float | None = None  # None if the reply came in one piece
    end_to_end_s: float = 0.0

    @property
    def stream_tokens_per_s(self) -> float | None:
        """After the first token."""
        if self.first_token_s is None or self.output_tokens < 2 or self.end_to_end_s <= self.first_token_s:
            return None
        return (self.output_tokens - 1) / (self.end_to_end_s - self.first_token_s)


class Recording:
    """The records of one run. Gaps are pooled, since a run has hundreds for each request."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.gaps_s = array("d")  # of completed requests
        self.role_changes = 0  # known only in a simulation

    def add(self, record: Record, deliveries_s: Sequence[float], ended_s: float) -> None:
        """Fills in the record's times from the run's clock. Tokens that arrive together are one delivery."""
        record.end_to_end_s = ended_s - record.arrival_s
        if deliveries_s:
            record.first_token_s = deliveries_s[0] - record.arrival_s
        if len(deliveries_s) > 1:
            gaps = np.diff(deliveries_s).tolist()
            record.p99_gap_s = percentiles(gaps, [99])[0]
            if record.outcome == "completed":
                self.gaps_s.extend(gaps)
        self.records.append(record)


def percentiles(values: Sequence[float], ranks: Sequence[float]) -> list[float]:
    """By nearest rank, so that each is a value that occurred."""
    ordered = np.sort(values)
    places = np.ceil(np.round(np.multiply(ranks, len(ordered)) / 100, 6)).astype(int) - 1
    return ordered[np.maximum(places, 0)].tolist()
