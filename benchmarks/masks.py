"""Times a step's grammar masks, which needs no GPU: python -m benchmarks.masks [MODEL]

64 requests write JSON to one schema, all in step, which is the worst case. Their masks cost nothing if they are done
before the forward pass. Without MODEL, the vocabulary is the V4.1 slice's, of made-up words.
"""

import argparse
import json
import random
import string
import tempfile
import time
from pathlib import Path
from statistics import mean, quantiles
from typing import Any

from baton.cache.spec import CacheSpec
from baton.chat.constraints import Constraints
from baton.chat.conversation import ReplyForm
from baton.chat.loading import load_model_text
from baton.chat.reply_grammar import reply_grammar
from baton.engine.sampling.grammar_compiler import GrammarCompiler
from baton.engine.sampling.masks import Constrained, Masker, mask_threads
from baton.engine.scheduler.sequence import Sequence
from baton.hub import model_folder, read_json
from baton.messages import Job
from baton.sampling import Sampling
from benchmarks import slices, v41_slice

STREAMS, RECORDS, NAME = 64, 20, 40
NAMES = {"any string": {"type": "string"}, f"maxLength {NAME}, reached": {"type": "string", "maxLength": NAME}}


def requests(folder: Path, compiler: GrammarCompiler, name: dict[str, Any]) -> list[tuple[Sequence, list[int]]]:
    """Each with the reply that it will write."""
    text, chance = load_model_text(folder, with_chat=False), random.Random(0)
    assert text.tokenizer
    record = {"type": "object", "properties": {"name": name}, "required": ["name"], "additionalProperties": False}
    constraints = Constraints(schema={"type": "array", "items": record})
    grammar, made = reply_grammar(ReplyForm(), constraints, {}, text.eos_token_ids), []
    for number in range(STREAMS):
        sampling = Sampling(max_tokens=10_000, grammar=grammar, grammar_id=number)
        sequence = Sequence(CacheSpec(16, ()), number, Job([0], 1, sampling))
        sequence.grammar = compiler.compile(sampling)
        sequence.grammar.result()
        records = [{"name": "".join(chance.choices(string.ascii_lowercase, k=NAME))} for _ in range(RECORDS)]
        made.append((sequence, text.tokenizer.encode(json.dumps(records), add_special_tokens=False)))
    return made


def step_seconds(masker: Masker, streams: list[tuple[Sequence, list[int]]], drafts: int) -> list[float]:
    """The grammar allows every draft, and half of them are accepted."""
    seconds, kept = [], 1 + drafts // 2
    for position in range(0, min(len(reply) for _, reply in streams) - drafts, kept):
        step = [
            Constrained(sequence, number * (1 + drafts), reply[position : position + drafts])
            for number, (sequence, reply) in enumerate(streams)
        ]
        began = time.perf_counter()
        masks = masker.compute(step)
        seconds.append(time.perf_counter() - began)
        if len(masks.outputs) != STREAMS * (1 + drafts):
            raise RuntimeError(f"the grammar barred a reply: {set(masks.errors.values())}")
        for sequence, reply in streams:
            sequence.tokens += reply[position : position + kept]
    return seconds


def report(folder: Path) -> None:
    config = read_json(folder / "config.json")
    vocab_size = config.get("text_config", config)["vocab_size"]
    compiler = GrammarCompiler(folder, vocab_size)
    print("| Names | Drafts | Threads | Mean, ms | p99, ms |\n|---|---|---|---|---|")
    for label, name in NAMES.items():
        for drafts in 0, 5:
            for threads in sorted({1, mask_threads()}):
                masker = Masker(STREAMS * (1 + drafts), vocab_size, threads)
                ms = [each * 1e3 for each in step_seconds(masker, requests(folder, compiler, name), drafts)]
                print(f"| {label} | {drafts} | {threads} | {mean(ms):.1f} | {quantiles(ms, n=100)[-1]:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a checkpoint's folder or hub name; its weights are not read")
    if model := parser.parse_args().model:
        report(model_folder(model, with_weights=False))
        return
    with tempfile.TemporaryDirectory() as folder:
        slices.write_config(Path(folder), v41_slice.slice_config())
        slices.write_tokenizer(Path(folder), v41_slice.slice_config())
        report(Path(folder))


if __name__ == "__main__":
    main()
