"""The options of `baton bench`."""

import json
import math
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from baton.bench.synthetic import Conversations, converse
from baton.bench.traces import MOONCAKE_BLOCK_TOKENS, read_trace
from baton.errors import BatonError

_SYNTHETIC = Conversations()
_LARGEST = 1e9


def _positive(value: float | list[float] | None) -> float | list[float] | None:
    for number in value if isinstance(value, list) else [] if value is None else [value]:
        if math.isnan(number) or not 1 / _LARGEST <= number <= _LARGEST:
            raise typer.BadParameter(f"{number:g} is not between {1 / _LARGEST:g} and {_LARGEST:g}")
    return value


def _load(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Load", callback=_positive)


def _synthetic(text: str, *, zero_is_fine: bool = False) -> Any:
    panel = "Synthetic conversations, when no trace is given"
    return typer.Option(help=text, rich_help_panel=panel, min=0, callback=None if zero_is_fine else _positive)


def _requests(text: str, *names: str, **checks: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Requests", **checks)


def _report(text: str, **checks: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Report", **checks)


def bench(
    trace: Annotated[Path | None, typer.Argument(help="A Mooncake-format trace.", show_default=False)] = None,
    url: Annotated[str, typer.Option(help="The address of any OpenAI server.")] = "http://127.0.0.1:8000",
    requests: Annotated[int | None, _load("Send only the first so many.")] = None,
    rate: Annotated[list[float] | None, _load("Mean requests per second. Repeat it for several runs.")] = None,
    prompt_scale: Annotated[float, _load("Multiplies prompt lengths, keeping what prompts share.")] = 1.0,
    output_scale: Annotated[float, _load("Multiplies reply lengths.")] = 1.0,
    max_prompt_tokens: Annotated[int | None, _load("Cut longer prompts to this, after scaling.")] = None,
    block_tokens: Annotated[int, _load("The tokens that one of the trace's hash ids stands for.")] = (
        MOONCAKE_BLOCK_TOKENS
    ),
    conversations: Annotated[int, _synthetic("How many.")] = _SYNTHETIC.count,
    conversation_rate: Annotated[float, _synthetic("How many start each second.")] = _SYNTHETIC.per_second,
    turns: Annotated[int, _synthetic("In each conversation.")] = _SYNTHETIC.turns,
    pause_s: Annotated[float, _synthetic("Mean time from one turn to the next.")] = _SYNTHETIC.pause_s,
    system_tokens: Annotated[int, _synthetic("A prefix that all share.", zero_is_fine=True)] = _SYNTHETIC.system_tokens,
    opening_tokens: Annotated[int, _synthetic("Mean first message.")] = _SYNTHETIC.opening_tokens,
    follow_up_tokens: Annotated[int, _synthetic("Mean later message.")] = _SYNTHETIC.follow_up_tokens,
    reply_tokens: Annotated[int, _synthetic("Mean reply.")] = _SYNTHETIC.reply_tokens,
    seed: Annotated[int, _synthetic("Of lengths and times.", zero_is_fine=True)] = _SYNTHETIC.seed,
    model: Annotated[str | None, _requests("By default, the first that the server lists.")] = None,
    text: Annotated[bool, _requests("Send words, for a server that takes no token ids.", "--text")] = False,
    vocab_size: Annotated[int, _requests("Token ids stay below this.", min=8, max=1 << 31)] = 32_000,
    salt: Annotated[int | None, _requests("Fixes the prompts. By default each run has new ones.")] = None,
    extra_body: Annotated[str, _requests("JSON fields to add to each request; null removes one.")] = "{}",
    timeout_s: Annotated[float, _requests("A request that takes longer fails.", callback=_positive)] = 600.0,
    first_token_ms: Annotated[float, _report("Target for the first token.", callback=_positive)] = 2000.0,
    gap_ms: Annotated[float, _report("Target for a request's p99 gap.", callback=_positive)] = 50.0,
    label: Annotated[str | None, _report("The run's name. By default, the model's.")] = None,
    out: Annotated[Path | None, _report("Write OUT.json and OUT.html, beside any runs that they hold.")] = None,
) -> None:
    """Replay a trace or synthetic conversations against a server, and report latency and goodput."""
    from baton.bench.files import ReportFiles
    from baton.bench.live import Plan, run_plan
    from baton.bench.server import Server
    from baton.bench.summary import Targets

    shape = Conversations(
        count=conversations,
        per_second=conversation_rate,
        turns=turns,
        pause_s=pause_s,
        system_tokens=system_tokens,
        opening_tokens=opening_tokens,
        follow_up_tokens=follow_up_tokens,
        reply_tokens=reply_tokens,
        seed=seed,
    )
    if trace and shape != _SYNTHETIC:
        raise BatonError("the options of synthetic conversations do not apply to a trace")
    workload = read_trace(trace, block_tokens) if trace else converse(shape)
    workload = workload.first(requests or len(workload.requests)).scaled(prompt_scale, output_scale)
    if max_prompt_tokens:
        workload = workload.clipped(max_prompt_tokens)
    shaping = {"prompt scale": prompt_scale, "output scale": output_scale, "max prompt tokens": max_prompt_tokens}
    plan = Plan(
        workloads=[workload.at_rate(each) for each in rate] if rate else [workload],
        targets=Targets(first_token_ms / 1000, gap_ms / 1000),
        model=model,
        label=label,
        as_text=text,
        vocab_size=vocab_size,
        salt=salt,
        extra_body=_json_object(extra_body),
        settings={name: f"{value:.10g}" for name, value in shaping.items() if value}
        | ({} if trace else {"shape": repr(shape)}),
    )
    run_plan(plan, Server(url, timeout_s), ReportFiles(out or Path(time.strftime("bench-%Y%m%d-%H%M%S"))))


def _json_object(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise BatonError(f"--extra-body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise BatonError("--extra-body must be a JSON object")
    return fields
