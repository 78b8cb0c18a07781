"""Runs side by side: what the JSON file holds, and the page shows."""

from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct

from baton.bench.records import Record, Recording
from baton.bench.summary import Summary, Targets, summarise
from baton.bench.workload import Workload
from baton.errors import BatonError


class Run(Struct, frozen=True, kw_only=True):
    label: str  # a policy, a layout or a server; runs of one label and workload make a line over their rates
    simulated: bool
    workload: str
    rate: float | None  # offered, in requests per second
    concurrency: int | None = None  # of a closed loop, which has no rate
    planned: int  # requests; more than were sent if the run was cut short
    ideal_hit_rate: float  # of the requests sent
    cut_short: str  # why, if it was
    settings: dict[str, str]
    targets: Targets
    summary: Summary
    records: list[Record]

    @classmethod
    def of(
        cls,
        label: str,
        workload: Workload,
        recording: Recording,
        targets: Targets,
        *,
        simulated: bool,
        settings: dict[str, str],
        cut_short: str = "",
        concurrency: int | None = None,
    ) -> Self:
        return cls(
            label=label,
            simulated=simulated,
            workload=workload.name,
            rate=None if concurrency else workload.rate,
            concurrency=concurrency,
            planned=len(workload.requests),
            ideal_hit_rate=workload.first(max(1, len(recording.records))).ideal_hit_rate(),
            cut_short=cut_short,
            settings=settings,
            targets=targets,
            summary=summarise(recording, targets),
            records=sorted(recording.records, key=lambda record: record.arrival_s),
        )

    @property
    def name(self) -> str:
        return f"{self.label} (simulated)" if self.simulated else self.label

    @property
    def title(self) -> str:
        if self.concurrency:
            return f"{self.name} at concurrency {self.concurrency}"
        return f"{self.name} at {self.rate:.3g}/s" if self.rate else self.name


class Report(Struct):
    runs: list[Run]


def read_report(path: Path) -> Report:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Report)
    except OSError as error:
        raise BatonError(f"cannot read {path}: {error.strerror}") from error
    except msgspec.DecodeError as error:
        raise BatonError(f"{path} is not a benchmark report: {error}") from error
