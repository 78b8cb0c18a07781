"""CSV traces of times and lengths, such as Azure's and BurstGPT's. Their prompts share nothing."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from baton.bench.workload import MAX_PROMPT_TOKENS, Request, Workload, blocks_for
from baton.errors import BatonError

logger = logging.getLogger(__name__)

_COLUMNS = {
    "Azure": ("TIMESTAMP", "ContextTokens", "GeneratedTokens"),
    "BurstGPT": ("Timestamp", "Request tokens", "Response tokens"),
}
_BLOCK_TOKENS = 512
_MAX_TITLE_LINES = 20
_TIME = re.compile(r"[0-9]{1,15}([.,][0-9]+)?([eE][-+]?0?[0-9])?")
_EXPONENT = re.compile(r"[0-9](\.[0-9]+)?[eE]\+?0?[0-9]")
_COUNT = re.compile(r"([0-9]{1,9}|[1-9][0-9]{0,2}([,'\s][0-9]{3}){1,2})([.,]0{1,2})?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")


def read_table(path: Path, text: str, block_tokens: int | None, unit_s: float | None) -> Workload:
    block_tokens, fresh_ids = block_tokens or _BLOCK_TOKENS, itertools.count()
    requests, empty = [], 0
    origin: float | datetime | None = None
    for where, (time, prompt, reply) in _rows(path, text):
        arrival, prompt_tokens, output_tokens = _time(where, time), _count(where, prompt), _count(where, reply)
        origin = arrival if origin is None else origin
        if isinstance(arrival, datetime) and isinstance(origin, datetime):
            arrival_s = (arrival - origin).total_seconds()
        elif isinstance(arrival, float) and isinstance(origin, float):
            arrival_s = (arrival - origin) * (unit_s or 1)
        else:
            raise BatonError(f"{where}: the timestamps mix dates and numbers")
        if prompt_tokens:
            hash_ids = tuple(itertools.islice(fresh_ids, blocks_for(prompt_tokens, block_tokens)))
            requests.append(Request(arrival_s, prompt_tokens, max(1, output_tokens), hash_ids))
        else:
            empty += 1
    if not requests:
        raise BatonError(f"{path} has no request with a prompt")
    if empty:
        logger.warning("%s: left out %d of its requests, which have no prompt tokens", path, empty)
    return Workload.of(path.name, block_tokens, requests)


def _rows(path: Path, text: str) -> Iterator[tuple[str, list[str]]]:
    """The three cells that matter, after the words that say where they are."""
    lines = io.StringIO(text)
    try:
        header_line, delimiter, header, places = _find_header(path, lines)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        for row in reader:
            cells, where = [cell.strip() for cell in row], f"{path}, line {header_line + reader.line_num}"
            if not any(cells) or (not cells[places[0] % len(cells)][:1].isdigit() and [*map(_key, cells)] == header):
                continue  # a blank row, or the header of a file that was appended
            if len(cells) <= max(places) or any(cells[len(header) :]):
                raise BatonError(f"{where}: has {len(cells)} cells, and the header has {len(header)}")
            yield where, [cells[place] for place in places]
    except csv.Error as error:
        raise BatonError(f"{path} is not valid CSV: {error}") from error


def _find_header(path: Path, lines: Iterator[str]) -> tuple[int, str, list[str], list[int]]:
    """Its line number, its delimiter, its names, and the places of the three columns."""
    for number, line in enumerate(itertools.islice(lines, _MAX_TITLE_LINES), 1):
        for delimiter, columns in itertools.product(",;\t|", _COLUMNS.values()):
            names = [_key(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])]
            if all(_key(column) in names for column in columns):
                return number, delimiter, names, [names.index(_key(column)) for column in columns]
    known = " or ".join(f"{name}'s ({', '.join(columns)})" for name, columns in _COLUMNS.items())
    raise BatonError(f"{path} is not a trace: it is neither JSON, nor CSV with columns like {known}")


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _time(where: str, cell: str) -> float | datetime:
    if _GROUPED.fullmatch(cell):
        raise BatonError(f"{where}: the comma in the timestamp {cell} may mark decimals or thousands; write it without")
    if _TIME.fullmatch(cell):
        return float(cell.replace(",", "."))
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        raise BatonError(
            f"{where}: the timestamp {cell[:40]!r} is neither a number nor a time like 2025-03-04 09:30:11.25"
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _count(where: str, cell: str) -> int:
    match = _COUNT.fullmatch(f"{float(cell):.12g}" if _EXPONENT.fullmatch(cell) else cell)
    if not match or (count := int(re.sub(r"\D", "", match[1]))) > MAX_PROMPT_TOKENS:
        raise BatonError(f"{where}: {cell[:40]!r} is not a number of tokens from 0 to {MAX_PROMPT_TOKENS}")
    return count
