"""Shows a run's progress and its figures in a terminal."""

import asyncio
import sys

from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton.bench import figures
from baton.bench.replay import Replay
from baton.bench.report import Run

_SHOWN_ERRORS = 5
_ERASE_LINE = "\r\x1b[K"


async def show_progress(replay: Replay, planned: int) -> None:
    """Until cancelled. A terminal's line is rewritten, and a log gets a line now and then."""
    in_place = sys.stderr.isatty()
    try:
        while True:
            ended = replay.recording.records
            failed = sum(record.outcome == "failed" for record in ended)
            line = f"sent {replay.sent} of {planned}: {replay.sent - len(ended)} waiting or running, "
            line += f"{len(ended) - failed} completed, {failed} failed"
            print(_ERASE_LINE + line if in_place else line + "\n", end="", file=sys.stderr, flush=True)
            await asyncio.sleep(0.25 if in_place else 10)
    finally:
        if in_place:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)


def show_run(run: Run) -> None:
    facts = Table.grid(padding=(0, 2))
    errors = [(f"{count} failed", error) for error, count in run.summary.errors.items()]
    for name, value in [*figures.facts(run).items(), *errors[:_SHOWN_ERRORS]]:
        facts.add_row(Text(name, no_wrap=True), Text(value))
    rows = figures.latencies(run)
    latencies = Table("", *next(iter(rows.values())), box=None, pad_edge=False)
    for name, spread in rows.items():
        latencies.add_row(name, *spread.values())
    Console().print(Text(f"{run.title}, on {run.workload}", style="bold"), facts, "", latencies, "")
