"""A run's figures in words, for the terminal and the page alike."""

from baton.bench.report import Run
from baton.bench.summary import Distribution

ABSENT = "n/a"


def headline(run: Run) -> dict[str, str]:
    """One row of the table that compares runs."""
    summary = run.summary
    routed = sum(summary.routes.values())
    return {
        "Completed": f"{summary.completed:,} of {run.planned:,}",
        "Goodput": f"{summary.goodput:.3g}/s",
        "Within targets": _share(summary.attainment),
        "First token p50": seconds(summary.first_token_s.p50 if summary.first_token_s else None),
        "First token p99": seconds(summary.first_token_s.p99 if summary.first_token_s else None),
        "Gap p99": seconds(summary.gap_s.p99 if summary.gap_s else None),
        "Output tokens": f"{summary.output_tokens_per_s:,.1f}/s",
        "Remote": _share(summary.routes.get("remote", 0) / routed if routed else None),
        "Hit rate": _share(summary.hit_rate),
        "Moved": _size(summary.transferred_bytes),
    }


def facts(run: Run) -> dict[str, str]:
    summary, targets = run.summary, run.targets
    return {
        "Requests": f"{summary.completed:,} completed, {summary.failed:,} failed, {summary.cancelled:,} cancelled and "
        f"{run.planned - summary.sent:,} not sent, in {seconds(summary.duration_s)}",
        "Targets": f"first token in {seconds(targets.first_token_s)}, p99 gap of {seconds(targets.p99_gap_s)}",
        "Goodput": f"{summary.goodput:.3g} requests/s, {_share(summary.attainment)} of those sent",
        "Throughput": f"{summary.requests_per_s:.3g} requests/s, {summary.prompt_tokens_per_s:,.1f} prompt tokens/s, "
        f"{summary.output_tokens_per_s:,.1f} output tokens/s",
        "Routes": _counts(summary.routes),
        "Reasons": _counts(summary.reasons),
        "Hit rate": f"{_share(summary.hit_rate)} (one unbounded cache: {_share(run.ideal_hit_rate)})",
        "Moved": _size(summary.transferred_bytes),
        "Acceptance length": ABSENT if summary.acceptance_length is None else f"{summary.acceptance_length:.2f}",
    }


def latencies(run: Run) -> dict[str, dict[str, str]]:
    summary = run.summary
    rows = {
        "First token": summary.first_token_s,
        "Gap": summary.gap_s,
        "A request's p99 gap": summary.p99_gap_s,
        "End to end": summary.end_to_end_s,
    }
    if not run.simulated:
        rows["Client's delay"] = summary.send_delay_s
    return {name: _spread(distribution) for name, distribution in rows.items()}


def seconds(value: float | None) -> str:
    if value is None:
        return ABSENT
    return f"{value * 1000:.3g} ms" if value < 0.9995 else f"{value:.3g} s" if value < 100 else f"{value:,.0f} s"


def _spread(distribution: Distribution | None) -> dict[str, str]:
    return {name: seconds(getattr(distribution, name, None)) for name in ("mean", "p50", "p90", "p99", "max")}


def _share(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.1%}"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items()) or ABSENT


def _size(count: int | None) -> str:
    if count is None:
        return ABSENT
    power = min(4, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
