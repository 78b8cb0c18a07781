"""`baton accept`."""

import asyncio
import time
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from baton.errors import BatonError

_TIMEOUT_S = 3600


def _expect(text: str, **checks: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Expected, by default of DeepSeek-V4.1-Flash", min=0, **checks)


def accept(
    problems: Annotated[Path, typer.Argument(help="GSM8K's test.jsonl.", show_default=False)],
    examples: Annotated[Path | None, typer.Option(help="Its train.jsonl, for the shots.")] = None,
    url: Annotated[str, typer.Option(help="A router's HTTP address.")] = "http://127.0.0.1:8000",
    out: Annotated[Path | None, typer.Option(help="The report, a new JSON file.")] = None,
    shots: Annotated[int, typer.Option(help="Examples before each problem.", min=0)] = 32,
    limit: Annotated[int | None, typer.Option(help="Ask only the first so many problems.", min=1)] = None,
    max_tokens: Annotated[int, typer.Option(help="The longest answer.", min=1)] = 1024,
    context: Annotated[int, typer.Option(help="The agents' mean prompt.", min=64, max=1 << 20)] = 65536,
    clients: Annotated[int, typer.Option(help="Agents at once.", min=1, max=512)] = 64,
    tokens_only: Annotated[bool, typer.Option("--tokens-only", help="Compare no bits, as on a CPU.")] = False,
    link_gb_per_s: Annotated[float, _expect("The slowest KV link.")] = 1.0,
    stream_tokens_per_s: Annotated[float, _expect("The median agent's speed.")] = 51.0,
    accuracy: Annotated[float, _expect("On GSM8K, in percent.", max=100)] = 96.36,
    acceptance_length: Annotated[float, _expect("On GSM8K; 1 without drafts.")] = 4.0,
) -> None:
    """Check a running cluster's links, routes, equal bits, speed and accuracy, and write one report."""
    from baton.bench.acceptance.checks import Acceptance, Standards, Verdict
    from baton.bench.gsm8k import read_examples, read_problems
    from baton.bench.server import Server
    from baton.bench.signals import stop_on_signals

    standards = Standards(
        link_gb_per_s, tokens_only, context, clients, stream_tokens_per_s, accuracy, acceptance_length, max_tokens
    )
    asked, server = read_problems(problems)[:limit], Server(url, _TIMEOUT_S)
    acceptance = Acceptance(server, standards, read_examples(examples, shots, asked), asked)
    path, began = out or Path(time.strftime("accepted-%Y%m%d-%H%M%S.json")), time.strftime("%Y-%m-%dT%H:%M:%S%z")
    verdicts: list[Verdict] = []

    async def check() -> None:
        async with server:
            async for verdict in acceptance.run():
                verdicts.append(verdict)
                print(f"{'passed' if verdict.passed else 'FAILED'}  {verdict.check}: {verdict.finding}", flush=True)

    async def run() -> str:
        """Returns what cut the checks short, if anything did."""
        checking = asyncio.create_task(check())
        stop_on_signals(checking.cancel)
        try:
            await checking
        except (asyncio.CancelledError, BatonError) as error:
            return str(error) or "stopped"
        return ""

    try:
        file = path.open("xb")
    except OSError as error:
        raise BatonError(f"cannot create {path}: {error.strerror}") from error
    cut_short = "an unexpected error"
    try:
        cut_short = asyncio.run(run())
    finally:  # a run that is cut short keeps what it found
        failed = [each.check for each in verdicts if not each.passed]
        outcome = {"passed": not (failed or cut_short), "cut_short": cut_short}
        about = {"url": server.url, "model": acceptance.model, "began": began, "baton": metadata.version("baton-serve")}
        report = {**outcome, **about, "standards": standards, "checks": verdicts}
        with file:
            file.write(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
        if verdicts:
            print(f"wrote {path}")
        else:
            path.unlink()
    if cut_short:
        raise BatonError(f"the checks were cut short: {cut_short}" if verdicts else cut_short)
    if failed:
        raise BatonError(f"the cluster failed: {', '.join(failed)}")
