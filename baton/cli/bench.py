"""The options of `baton bench`."""

import json
import logging
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from baton.bench.workload import Workload
from baton.cli.workload import Load, positive, with_load
from baton.errors import BatonError

logger = logging.getLogger(__name__)


def _requests(text: str, *names: str, **checks: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Requests", **checks)


def _report(text: str, **checks: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Report", **checks)


@with_load
def bench(
    load: Load,
    url: Annotated[str, typer.Option(help="The address of any OpenAI server.")] = "http://127.0.0.1:8000",
    concurrency: Annotated[
        list[int] | None,
        typer.Option(
            help="Keep so many requests under way. Repeat it for several runs.", rich_help_panel="Load", min=1
        ),
    ] = None,
    model: Annotated[str | None, _requests("By default, the first that the server lists.")] = None,
    chat: Annotated[bool, _requests("Send messages to /v1/chat/completions.", "--chat")] = False,
    text: Annotated[bool, _requests("Send words, for a server that takes no token ids.", "--text")] = False,
    vocab_size: Annotated[
        int | None, _requests("Token ids stay below this. By default, found by trial.", min=8, max=1 << 31)
    ] = None,
    salt: Annotated[int | None, _requests("Fixes the prompts. By default each run has new ones.")] = None,
    extra_body: Annotated[str, _requests("JSON fields to add to each request; null removes one.")] = "{}",
    timeout_s: Annotated[float, _requests("A request that takes longer fails.", callback=positive)] = 600.0,
    first_token_ms: Annotated[float, _report("Target for the first token.", callback=positive)] = 2000.0,
    gap_ms: Annotated[float, _report("Target for a request's p99 gap.", callback=positive)] = 50.0,
    label: Annotated[str | None, _report("The run's name. By default, the model's.")] = None,
    out: Annotated[Path | None, _report("Write OUT.json and OUT.html, beside any runs that they hold.")] = None,
) -> None:
    """Replay a trace or synthetic conversations against a server, and report latency and goodput."""
    from baton.bench.files import ReportFiles
    from baton.bench.live import Benchmark, run_benchmark
    from baton.bench.server import Server
    from baton.bench.summary import Targets

    benchmark = Benchmark(
        runs=_runs(load, concurrency or []),
        targets=Targets(first_token_ms / 1000, gap_ms / 1000),
        model=model,
        label=label,
        form="chat" if chat else "text" if text or load.workload.requests[0].has_text else "token ids",
        vocab_size=vocab_size,
        salt=salt,
        extra_body=_json_object(extra_body),
        settings=load.settings,
    )
    run_benchmark(benchmark, Server(url, timeout_s), ReportFiles(out or Path(time.strftime("bench-%Y%m%d-%H%M%S"))))


def _runs(load: Load, concurrencies: list[int]) -> list[tuple[Workload, int | None]]:
    if not concurrencies:
        return [(load.workload.at_rate(rate), None) for rate in load.rates] or [(load.workload, None)]
    if load.rates:
        raise BatonError("give --rate or --concurrency, not both: under a fixed concurrency the server sets the rate")
    if max(concurrencies) > (most := len(load.workload.chains())):
        logger.warning("--concurrency %d cannot be reached: this load has at most %d at once", max(concurrencies), most)
    return [(load.workload, each) for each in concurrencies]


def _json_object(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise BatonError(f"--extra-body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise BatonError("--extra-body must be a JSON object")
    return fields
