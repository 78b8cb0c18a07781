"""Scores GSM8K through a running cluster: python -m benchmarks.gsm8k test.jsonl --examples train.jsonl"""

import argparse
import asyncio
import re
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from baton.bench.json_lines import read_json_lines
from baton.bench.records import Serving
from baton.bench.server import Server, ServerError, UnreachableError
from baton.bench.summary import mean_acceptance_length
from baton.errors import BatonError

NUMBER = r"(?:(?<![\w)])-)?\$?(?:\d+(?:,\d{3})*(?:\.\d+)?|(?<!\w)\.\d+)"
MARKED_NUMBER = rf"####\s*({NUMBER})"
TIMEOUT_S = 3600


class Problem(Struct):
    question: str
    answer: str


class Answer(Struct, kw_only=True):
    index: int
    correct: bool = False
    marked: bool = False  # the reply gave its number after ####, as the examples do
    text: str = ""
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    served: Serving | None = None
    error: str = ""


def final_number(text: str) -> Decimal | None:
    """The number after ####, or else the last one."""
    found = re.findall(MARKED_NUMBER, text)[:1] or re.findall(NUMBER, text)[-1:]
    return Decimal(re.sub("[$,]", "", found[0])) if found else None


def read_problems(path: Path) -> list[Problem]:
    problems = []
    for where, problem in read_json_lines(path, Problem):
        if not re.search(MARKED_NUMBER, problem.answer):
            raise BatonError(f"{where}: the answer has no number after ####")
        problems.append(problem)
    return problems


def read_examples(path: Path | None, shots: int, problems: list[Problem]) -> list[Problem]:
    if not shots:
        return []
    if path is None:
        raise BatonError(f"{shots} shots need --examples, a file of training problems; or pass --shots 0")
    examples = read_problems(path)[:shots]
    if len(examples) < shots:
        raise BatonError(f"{path} has {len(examples)} problems, too few for {shots} shots")
    if {each.question for each in examples} & {each.question for each in problems}:
        raise BatonError(f"{path} holds the answers to problems that are to be scored")
    return examples


def conversation(examples: list[Problem], problem: Problem) -> list[dict[str, str]]:
    messages = []
    for example in examples:
        messages += [{"role": "user", "content": example.question}, {"role": "assistant", "content": example.answer}]
    return [*messages, {"role": "user", "content": problem.question}]


async def ask(server: Server, body: dict[str, Any], index: int, problem: Problem) -> Answer:
    try:
        reply = await server.call("/v1/chat/completions", body)
    except UnreachableError:
        raise
    except ServerError as error:
        return Answer(index=index, error=str(error))
    choice = reply["choices"][0]
    text = choice["message"]["content"] or ""
    return Answer(
        index=index,
        correct=final_number(text) == final_number(problem.answer),
        marked=bool(re.search(MARKED_NUMBER, text)),
        text=text,
        token_ids=choice.get("token_ids"),
        finish_reason=choice["finish_reason"],
        served=msgspec.convert(reply.get("baton"), Serving | None),
    )


async def score(
    options: argparse.Namespace,
    examples: list[Problem],
    problems: list[Problem],
    answers: list[Answer],
    saved: BinaryIO | None,
) -> None:
    """Appends to `answers` as they come, so that a run cut short keeps them."""
    unasked = enumerate(problems)
    async with Server(options.url, TIMEOUT_S) as server:
        settings = {
            "model": await server.first_model(),
            "temperature": 0,
            "max_tokens": options.max_tokens,
            "return_token_ids": True,
        } | ({} if options.thinking else {"reasoning_effort": "none"})

        async def ask_in_turn() -> None:
            for index, problem in unasked:
                answer = await ask(server, settings | {"messages": conversation(examples, problem)}, index, problem)
                answers.append(answer)
                if saved:
                    saved.write(msgspec.json.encode(answer) + b"\n")
                if len(answers) % max(1, len(problems) // 20) == 0:
                    right = sum(each.correct for each in answers)
                    print(f"{len(answers)} of {len(problems)} answered, {right} right", file=sys.stderr)

        await asyncio.gather(*(ask_in_turn() for _ in range(min(options.concurrency, len(problems)))))


def describe(answers: list[Answer], shots: int) -> str:
    right, total = sum(each.correct for each in answers), len(answers)
    marked = sum(each.correct and each.marked for each in answers)
    served = [each.served for each in answers if each.served]
    length = mean_acceptance_length(each.acceptance_length for each in served)
    routes = Counter(each.route for each in served)
    lines = [
        f"accuracy: {right / total:.2%} ({right} of {total}, {shots}-shot)",
        f"counting only numbers after ####: {marked / total:.2%}",
        f"acceptance length: {'no speculation' if length is None else f'{length:.3f}'}",
        f"routes: {routes['local']} local, {routes['remote']} remote",
        f"cut off by --max-tokens: {sum(each.finish_reason == 'length' for each in answers)}",
    ]
    errors = Counter(each.error for each in answers if each.error)
    return "\n".join(lines + [f"{count} failed, and count as wrong: {error}" for error, count in errors.most_common(5)])


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path, help="JSON lines with a question and an answer")
    parser.add_argument("--examples", type=Path, help="the same, for the shots")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--shots", type=int, default=32, help="the first so many examples (32)")
    parser.add_argument("--limit", type=int, help="score only the first so many problems")
    parser.add_argument("--max-tokens", type=int, default=1024, help="the longest reply (1024)")
    parser.add_argument("--concurrency", type=int, default=32, help="requests at once (32)")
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
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        try:
            saved = stack.enter_context(options.save.open("xb", buffering=0)) if options.save else None
        except OSError as error:
            raise BatonError(f"cannot create {options.save}: {error.strerror}") from error
        try:
            asyncio.run(score(options, examples, problems, answers, saved))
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
