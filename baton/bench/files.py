"""Writes a report as NAME.json and NAME.html."""

import tempfile
from pathlib import Path

import msgspec

from baton.bench.page import render_page
from baton.bench.report import Report, Run, read_report
from baton.errors import BatonError


class ReportFiles:
    """Fails at once if the files cannot be written, rather than after a long run. Earlier runs in them are kept."""

    def __init__(self, name: Path) -> None:
        if name.is_dir():
            name /= "report"
        stem = name.with_suffix("") if name.suffix in (".json", ".html") else name
        self.json, self.html = Path(f"{stem}.json"), Path(f"{stem}.html")
        try:
            stem.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=stem.parent).close()
        except OSError as error:
            raise BatonError(f"cannot write in {stem.parent}: {error.strerror}") from error
        if self.html.exists() and not self.json.exists():
            raise BatonError(f"{self.html} exists, and would be overwritten; choose another name")
        self._report = read_report(self.json) if self.json.exists() else Report([])

    def add(self, *runs: Run) -> None:
        self._report.runs += runs
        _replace(self.json, msgspec.json.encode(self._report) + b"\n")
        _replace(self.html, render_page(self._report).encode())


def _replace(path: Path, content: bytes) -> None:
    partial = Path(f"{path}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise BatonError(f"cannot write {path}: {error.strerror}") from error
