"""Traces whose hash ids say what prompts share: Mooncake's, and Bailian's, which counts seconds and smaller blocks."""

import logging
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from baton.bench.json_lines import parse_json_lines
from baton.bench.workload import MAX_PROMPT_TOKENS, Request, Workload, blocks_for
from baton.errors import BatonError

logger = logging.getLogger(__name__)


class _Line(Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1e15)]
    input_length: Annotated[int, Meta(gt=0, le=MAX_PROMPT_TOKENS)]
    output_length: Annotated[int, Meta(ge=0, le=MAX_PROMPT_TOKENS)]
    hash_ids: tuple[int, ...]


def read_mooncake(
    path: Path, text: str, block_tokens: int | None, unit_s: float | None, *, is_bailian: bool
) -> Workload:
    block_tokens = block_tokens or (16 if is_bailian else 512)
    per_second = 1 / unit_s if unit_s else 1 if is_bailian else 1000
    requests, timestamps = [], []
    for where, line in parse_json_lines(path, text, _Line):
        blocks = blocks_for(line.input_length, block_tokens)
        if len(line.hash_ids) != blocks:
            raise BatonError(
                f"{where}: input_length {line.input_length} takes {blocks} hash_ids of {block_tokens} tokens each, "
                f"not {len(line.hash_ids)}; --block-tokens sets another size"
            )
        timestamps.append(line.timestamp)
        arrival_s, output_tokens = line.timestamp / per_second, max(1, line.output_length)
        requests.append(Request(arrival_s, line.input_length, output_tokens, line.hash_ids))
    workload = Workload.of(path.name, block_tokens, requests)
    if not unit_s and not is_bailian and _look_like_seconds(timestamps):
        logger.warning(
            "%s: its timestamps are read as milliseconds, which makes %.0f requests a second. "
            "If they are seconds, pass --time-unit s; if not, --time-unit ms",
            path,
            workload.rate,
        )
    return workload


def _look_like_seconds(timestamps: list[float]) -> bool:
    """As milliseconds, they would mean hundreds of requests a second. A few whole numbers are too little to tell."""
    span = max(timestamps) - min(timestamps)
    if not span:
        return False
    mean_gap = span / (len(timestamps) - 1)
    if all(each.is_integer() for each in timestamps):
        return len(timestamps) >= 10 and mean_gap < 2
    return mean_gap < 10
