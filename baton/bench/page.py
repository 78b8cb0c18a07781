"""Shows a report as one HTML page that needs no other file."""

from collections.abc import Callable
from importlib.resources import files

import jinja2

from baton.bench import figures, plots
from baton.bench.plots import Axis, Plot, Series, plot
from baton.bench.records import Record
from baton.bench.report import Report, Run
from baton.bench.summary import CURVE_RANKS, Summary

_MAX_OVERLAID_RUNS = 8
_MAX_DOTS = 2000  # in one plot
_PERCENT = "{:g}%".format
_ROUTE_STYLES = {"local": 0, "remote": 1, "completed": 2, "failed": 3, "cancelled": 7}


def render_page(report: Report) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(files("baton.bench").joinpath("page.html").read_text("utf-8"))
    workloads: dict[str, list[Run]] = {}
    for run in report.runs:
        workloads.setdefault(run.workload, []).append(run)
    return template.render(
        workloads=workloads,
        simulated=[run.simulated for run in report.runs],
        comparisons=_comparisons,
        details=_details,
        figures=figures,
        frame=plots,
    )


def _comparisons(runs: list[Run]) -> list[Plot]:
    drawn = _over_rates(runs) if len({run.rate for run in runs if run.rate}) > 1 else []
    if 1 < len(runs) <= _MAX_OVERLAID_RUNS:
        drawn += _distributions(runs)
    return [each for each in drawn if each]


def _details(run: Run) -> list[Plot]:
    arrival = Axis("arrival, in seconds")
    length = Axis("prompt tokens", "{:,.0f}".format, logarithmic=True)
    first_token = _time_axis(run.targets.first_token_s)
    gap = _time_axis(run.targets.p99_gap_s)

    def scatter(title: str, x: Axis, y: Axis, point: Callable[[Record], tuple[float, float | None]]) -> Plot | None:
        groups: dict[str, list[tuple[float, float]]] = {}
        for record in run.records[:: len(run.records) // (_MAX_DOTS + 1) + 1]:
            across, up = point(record)
            if up is not None:
                name = record.serving.route if record.serving and record.outcome == "completed" else record.outcome
                groups.setdefault(name, []).append((across, up))
        series = [Series(name, _ROUTE_STYLES.get(name, 4), points) for name, points in sorted(groups.items())]
        return plot(title, x, y, series, lines=False, dots=True)

    drawn = [
        *_distributions([run]),
        scatter("First token, by arrival", arrival, first_token, lambda it: (it.arrival_s, _first_news(it))),
        scatter("p99 gap, by arrival", arrival, gap, lambda it: (it.arrival_s, it.p99_gap_s)),
        scatter("First token, by length", length, first_token, lambda it: (it.prompt_tokens, _first_news(it))),
    ]
    return [each for each in drawn if each]


def _first_news(record: Record) -> float:
    """A request that got no token is drawn where it ended."""
    return record.end_to_end_s if record.first_token_s is None else record.first_token_s


def _distributions(runs: list[Run]) -> list[Plot | None]:
    def cumulative(title: str, field: str) -> Plot | None:
        series = [
            Series(run.title, style, list(zip(distribution.curve, CURVE_RANKS, strict=True)))
            for style, run in enumerate(runs)
            if (distribution := getattr(run.summary, field))
        ]
        return plot(title, _time_axis(_common_target(runs, field)), Axis("completed requests", _PERCENT), series)

    titles = {"first_token_s": "First token", "p99_gap_s": "A request's p99 gap", "end_to_end_s": "End to end"}
    return [cumulative(title, field) for field, title in titles.items()]


def _over_rates(runs: list[Run]) -> list[Plot | None]:
    def sweep(title: str, y: Axis, figure: Callable[[Summary], float | None]) -> Plot | None:
        lines: dict[str, list[tuple[float, float]]] = {run.name: [] for run in runs}
        for run in runs:
            if run.rate and (value := figure(run.summary)) is not None:
                lines[run.name].append((run.rate, value))
        series = [Series(name, style, sorted(points)) for style, (name, points) in enumerate(lines.items())]
        return plot(title, Axis("offered requests per second"), y, series, dots=True)

    first_token, gap = (_time_axis(_common_target(runs, field)) for field in ("first_token_s", "p99_gap_s"))
    return [
        sweep("Goodput", Axis("requests per second"), lambda it: it.goodput),
        sweep("First token, p99", first_token, lambda it: it.first_token_s.p99 if it.first_token_s else None),
        sweep("A request's p99 gap, p90", gap, lambda it: it.p99_gap_s.p90 if it.p99_gap_s else None),
    ]


def _common_target(runs: list[Run], field: str) -> float | None:
    targets = {getattr(run.targets, field, None) for run in runs}
    return targets.pop() if len(targets) == 1 else None


def _time_axis(target: float | None) -> Axis:
    return Axis("", figures.seconds, logarithmic=True, target=target)
