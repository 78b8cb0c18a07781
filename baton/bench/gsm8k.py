"""Asks a server GSM8K's problems, and marks its answers."""

import asyncio
import re
import sys
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from baton.bench.json_lines import read_json_lines
from baton.bench.records import Serving
from baton.bench.server import Server, ServerError, UnreachableError
from baton.bench.summary import mean_acceptance_length
from baton.errors import BatonError

NUMBER = r"(?:(?<![\w)])-)?\$?(?:\d+(?:,\d{3})*(?:\.\d+)?|(?<!\w)\.\d+)"
MARKED_NUMBER = rf"####\s*({NUMBER})"
SHOTS, MAX_TOKENS, CONCURRENCY = 32, 1024, 32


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
    server: Server,
    examples: list[Problem],
    problems: list[Problem],
    on_answer: Callable[[Answer], None],
    *,
    max_tokens: int = MAX_TOKENS,
    concurrency: int = CONCURRENCY,
    thinking: bool = False,
) -> None:
    """Hands over each answer as it comes, so that a run cut short keeps them."""
    unasked, verdicts = enumerate(problems), list[bool]()
    settings = {"model": await server.first_model(), "temperature": 0, "max_tokens": max_tokens}
    settings |= {"return_token_ids": True} | ({} if thinking else {"reasoning_effort": "none"})

    async def ask_in_turn() -> None:
        for index, problem in unasked:
            answer = await ask(server, settings | {"messages": conversation(examples, problem)}, index, problem)
            on_answer(answer)
            verdicts.append(answer.correct)
            if len(verdicts) % max(1, len(problems) // 20) == 0:
                print(f"{len(verdicts)} of {len(problems)} answered, {sum(verdicts)} right", file=sys.stderr)

    await asyncio.gather(*(ask_in_turn() for _ in range(min(concurrency, len(problems)))))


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
