"""Simulates each layout under each policy at each rate, and says which did best."""

import gc
import signal
import sys
from collections import defaultdict
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton.bench.files import ReportFiles
from baton.bench.report import Run
from baton.bench.simulation.cluster import Simulator
from baton.bench.summary import Targets
from baton.config.schema import Config
from baton.errors import BatonError


class Candidate(NamedTuple):
    label: str
    config: Config


def sweep(
    simulator: Simulator,
    candidates: list[Candidate],
    rates: list[float | None],
    files: ReportFiles,
    settings: dict[str, str],
) -> None:
    """What has been simulated is written even if the sweep is cut short."""
    runs: list[Run] = []
    planned = len(rates) * len(candidates)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # nohup ignores it
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        for rate in rates:
            for candidate in candidates:
                runs.append(_run(simulator, candidate, rate, settings))
                progress = f"{len(runs)} of {planned}"
                print(f"{progress}: {runs[-1].title}, goodput {runs[-1].summary.goodput:.3g}/s", file=sys.stderr)
    except (KeyboardInterrupt, SystemExit):
        raise BatonError(f"the sweep was cut short after {len(runs)} of {planned} runs") from None
    finally:
        if runs:
            files.add(*runs)
            print(f"wrote {files.json} and {files.html}", file=sys.stderr)
    if not any(run.summary.completed for run in runs):
        raise BatonError(f"no request completed: {next(iter(runs[0].summary.errors))}")
    _show(runs, simulator)


def recommend(runs: list[Run]) -> str:
    """The label with the most goodput over all rates."""
    totals: defaultdict[str, float] = defaultdict(float)
    for run in runs:
        totals[run.label] += run.summary.goodput
    best = max(totals, key=lambda label: totals[label])
    if not totals[best]:
        return "No request met both targets in any simulated run, so there is nothing to recommend."
    worst = min((run for run in runs if run.label == best), key=lambda run: run.summary.attainment)
    attainment = f"at least {int(worst.summary.attainment * 100)}% of its requests met both targets at each rate"
    return f"Recommended, by simulation: {best}. It has the most goodput over these rates, and {attainment}."


def _run(simulator: Simulator, candidate: Candidate, rate: float | None, settings: dict[str, str]) -> Run:
    hardware, costs, policy = simulator.hardware, simulator.hardware.costs, candidate.config.policy
    gc.disable()  # a collection walks every prompt under way
    try:
        recording = simulator.run(candidate.config, rate)
    finally:
        gc.enable()
    about = {
        "costs": f"{costs.model} on {costs.device}",
        "link": f"{hardware.link_bytes_per_s / 1e9:g} GB/s",
        "door": f"{simulator.door_s * 1e3:g} ms",
    }
    if max(ranks := [each.costs.ranks for each in simulator.hardware_of.values()]) > 1:
        about["ranks"] = "{} in a prefill worker, {} in a decode worker".format(*ranks)
    if costs.drafts and candidate.config.speculation.method != "none":
        about["acceptance"] = f"{hardware.acceptance:g}"
    if candidate.config.cache.disk_path:
        about["disk"] = f"{hardware.disk_bytes_per_s / 1e9:g} GB/s"
    if candidate.config.planner.enabled:
        about["role changes"] = str(recording.role_changes)
    return Run.of(
        candidate.label,
        simulator.workload.at_rate(rate) if rate else simulator.workload,
        recording,
        Targets(policy.first_token_ms / 1000, policy.gap_ms / 1000),
        simulated=True,
        settings=about | settings,
    )


def _show(runs: list[Run], simulator: Simulator) -> None:
    by_label: defaultdict[str, list[Run]] = defaultdict(list)
    for run in runs:
        by_label[run.label].append(run)
    rates = [f"at {run.rate:.3g}/s" if run.rate else "at once" for run in by_label[runs[0].label]]
    table = Table("", *rates, "Sum", box=None, pad_edge=False)
    for label, row in by_label.items():
        goodputs = [run.summary.goodput for run in row]
        table.add_row(Text(label), *(f"{goodput:.2f}" for goodput in (*goodputs, sum(goodputs))))
    costs = simulator.hardware.costs
    title = f"Simulated goodput, in requests per second: {runs[0].workload}, {costs.model} on {costs.device}"
    Console().print(Text(title, style="bold"), table, "", Text(recommend(runs)), sep="\n")
    if (worst := max(runs, key=lambda run: run.summary.failed)).summary.failed:
        failed = f"{worst.summary.failed} of {worst.summary.sent} requests failed"
        print(f"warning: {failed} in {worst.title}, such as: {next(iter(worst.summary.errors))}", file=sys.stderr)
