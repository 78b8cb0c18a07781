"""Reduces a run's records to its figures."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from msgspec import Struct

from baton.bench.records import Record, Recording, percentiles

CURVE_RANKS = (*range(100), 99.5, 99.9, 100)


class Targets(Struct, frozen=True):
    first_token_s: float = 2.0
    p99_gap_s: float = 0.05

    def met_by(self, record: Record) -> bool:
        in_time = record.first_token_s is not None and record.first_token_s <= self.first_token_s
        return record.outcome == "completed" and in_time and (record.p99_gap_s or 0) <= self.p99_gap_s


class Distribution(Struct, frozen=True):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float
    curve: list[float]  # the percentiles at CURVE_RANKS


class Summary(Struct, frozen=True, kw_only=True):
    """Only completed requests count towards anything but the first block of fields. None means not reported."""

    sent: int
    completed: int
    failed: int
    cancelled: int
    errors: dict[str, int]
    duration_s: float  # from the start of the run to the end of its last request
    send_delay_s: Distribution | None

    goodput: float  # requests per second that met both targets
    attainment: float  # their share of the requests sent
    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    first_token_s: Distribution | None
    gap_s: Distribution | None
    p99_gap_s: Distribution | None  # over requests
    end_to_end_s: Distribution | None
    routes: dict[str, int]
    reasons: dict[str, int]
    hit_rate: float | None
    transferred_bytes: int | None
    acceptance_length: float | None


def summarise(recording: Recording, targets: Targets) -> Summary:
    records = recording.records
    outcomes = Counter(record.outcome for record in records)
    completed = [record for record in records if record.outcome == "completed"]
    servings = [record.serving for record in completed if record.serving]
    good = sum(map(targets.met_by, records))
    duration = max((record.arrival_s + record.end_to_end_s for record in records), default=0.0)
    per_second = 1 / duration if duration else 0.0
    prompt_tokens = sum(record.prompt_tokens for record in completed)
    cached = [record.cached_tokens for record in completed if record.cached_tokens is not None]
    return Summary(
        sent=len(records),
        completed=len(completed),
        failed=outcomes["failed"],
        cancelled=outcomes["cancelled"],
        errors=_tally(record.error for record in records if record.outcome == "failed"),
        duration_s=duration,
        send_delay_s=_distribution([record.send_delay_s for record in records]),
        goodput=good * per_second,
        attainment=good / max(1, len(records)),
        requests_per_s=len(completed) * per_second,
        prompt_tokens_per_s=prompt_tokens * per_second,
        output_tokens_per_s=sum(record.output_tokens for record in completed) * per_second,
        first_token_s=_distribution([each.first_token_s for each in completed if each.first_token_s is not None]),
        gap_s=_distribution(recording.gaps_s),
        p99_gap_s=_distribution([record.p99_gap_s for record in completed if record.p99_gap_s is not None]),
        end_to_end_s=_distribution([record.end_to_end_s for record in completed]),
        routes=_tally(serving.route for serving in servings),
        reasons=_tally(serving.reason for serving in servings),
        hit_rate=sum(cached) / prompt_tokens if cached and prompt_tokens else None,  # some servers omit a zero
        transferred_bytes=sum(serving.transferred_bytes for serving in servings) if servings else None,
        acceptance_length=mean_acceptance_length(serving.acceptance_length for serving in servings),
    )


def mean_acceptance_length(lengths: Iterable[float | None]) -> float | None:
    """Over the requests that were speculated on."""
    reported = [length for length in lengths if length is not None]
    return fmean(reported) if reported else None


def _tally(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(names).most_common())


def _distribution(values: Sequence[float]) -> Distribution | None:
    if not values:
        return None
    curve = percentiles(values, CURVE_RANKS)
    return Distribution(fmean(values), curve[50], curve[90], curve[99], curve[-1], curve)
