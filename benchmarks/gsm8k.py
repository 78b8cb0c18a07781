"""Scores GSM8K through a running cluster: python -m benchmarks.gsm8k test.jsonl --examples train.jsonl"""

import argparse
import asyncio
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from baton.bench.gsm8k import CONCURRENCY, MAX_TOKENS, SHOTS, Answer, describe, read_examples, read_problems, score
from baton.bench.server import Server
from baton.errors import BatonError

TIMEOUT_S = 3600


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path, help="JSON lines with a question and an answer")
    parser.add_argument("--examples", type=Path, help="the same, for the shots")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--shots", type=int, default=SHOTS, help="the first so many examples (32)")
    parser.add_argument("--limit", type=int, help="score only the first so many problems")
    parser.add_argument("--max-tokens", type=int, default=MAX_TOKENS, help="the longest reply (1024)")
    parser.add_argument("--concurrency", type=int, default=CONCURRENCY, help="requests at once (32)")
    parser.add_argument("--thinking", action="store_true", help="leave the model's reasoning at its default")
    parser.add_argument("--save", type=Path, help="a new file for the answers, as JSON lines")
    options = parser.parse_args(arguments)
    for name, least in {"shots": 0, "limit": 1, "max_tokens": 1, "concurrency": 1}.items():
        if (value := getattr(options, name)) is not None and value < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    return options


def run(options: argparse.Namespace) -> None:
    problems = read_problems(options.problems)[: options.limit]
    examples = read_examples(options.examples, options.shots, problems)
    answers: list[Answer] = []

    def keep(answer: Answer) -> None:
        answers.append(answer)
        if saved:
            saved.write(msgspec.json.encode(answer) + b"\n")

    async def ask_all() -> None:
        asking = {name: getattr(options, name) for name in ("max_tokens", "concurrency", "thinking")}
        async with Server(options.url, TIMEOUT_S) as server:
            await score(server, examples, problems, keep, **asking)

    with ExitStack() as stack, suppress(KeyboardInterrupt):
        try:
            saved = stack.enter_context(options.save.open("xb", buffering=0)) if options.save else None
        except OSError as error:
            raise BatonError(f"cannot create {options.save}: {error.strerror}") from error
        try:
            asyncio.run(ask_all())
        finally:
            if answers:
                print(describe(answers, options.shots))
            elif saved:
                options.save.unlink()
    if missing := len(problems) - sum(not answer.error for answer in answers):
        raise BatonError(f"{missing} of {len(problems)} problems got no answer")


def main(arguments: list[str] | None = None) -> None:
    try:
        run(parse_options(arguments))
    except BatonError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
