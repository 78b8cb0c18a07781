"""Reads request traces. The format is told from the content, not from the file's name."""

import re
from pathlib import Path
from typing import Any

from baton.bench.json_lines import parse_json_lines, read_text
from baton.bench.traces.mooncake import read_mooncake
from baton.bench.traces.sharegpt import read_sharegpt
from baton.bench.traces.tables import read_table
from baton.bench.workload import Workload
from baton.errors import BatonError

_JSON_START = re.compile(r"[\s\ufeff\[]*[{\]]")


def read_trace(path: Path, block_tokens: int | None = None, unit_s: float | None = None) -> Workload:
    """`unit_s` is the seconds in one unit of a numeric timestamp. Each format has defaults for it and for the block."""
    text = read_text(path)
    if not _JSON_START.match(text):
        return read_table(path, text, block_tokens, unit_s)
    _, first = next(parse_json_lines(path, text, dict[str, Any]))
    if "conversations" not in first:
        return read_mooncake(path, text, block_tokens, unit_s, is_bailian="parent_chat_id" in first)
    if block_tokens or unit_s:
        raise BatonError(f"{path} has no timestamps or hash ids, so --time-unit and --block-tokens do not apply")
    return read_sharegpt(path, text)
