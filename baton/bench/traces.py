"""Reads request traces in Mooncake's format."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from baton.bench.json_lines import read_json_lines
from baton.bench.workload import MAX_PROMPT_TOKENS, Request, Workload, blocks_for
from baton.errors import BatonError

MOONCAKE_BLOCK_TOKENS = 512


class _Line(Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1e15)]  # in milliseconds
    input_length: Annotated[int, Meta(gt=0, le=MAX_PROMPT_TOKENS)]
    output_length: Annotated[int, Meta(ge=0, le=MAX_PROMPT_TOKENS)]
    hash_ids: tuple[int, ...]


def read_trace(path: Path, block_tokens: int = MOONCAKE_BLOCK_TOKENS) -> Workload:
    requests = []
    for where, line in read_json_lines(path, _Line):
        blocks = blocks_for(line.input_length, block_tokens)
        if len(line.hash_ids) != blocks:
            raise BatonError(
                f"{where}: input_length {line.input_length} takes {blocks} hash_ids of {block_tokens} tokens each, "
                f"not {len(line.hash_ids)}; --block-tokens sets another size"
            )
        requests.append(Request(line.timestamp / 1000, line.input_length, max(1, line.output_length), line.hash_ids))
    return Workload.of(path.name, block_tokens, requests)
