"""Measures a running server: one run for each workload, each saved as it ends."""

import asyncio
import resource
import secrets
import sys
from typing import Any

from msgspec import Struct

from baton.bench.files import ReportFiles
from baton.bench.prompts import DEFAULT_VOCAB_SIZE, MIN_VOCAB_SIZE, Prompts
from baton.bench.replay import Bodies, PromptForm, Replay
from baton.bench.report import Run
from baton.bench.server import Server, ServerError
from baton.bench.signals import stop_on_signals
from baton.bench.summary import Targets
from baton.bench.terminal import show_progress, show_run
from baton.bench.workload import Request, Workload
from baton.errors import BatonError

_TRIAL = Workload("trial", 32, (Request(0.0, 32, 2, (0,)),))


class Benchmark(Struct, frozen=True, kw_only=True):
    runs: list[tuple[Workload, int | None]]  # each with its concurrency, if the loop is closed
    targets: Targets
    model: str | None
    label: str | None
    form: PromptForm
    vocab_size: int | None
    salt: int | None
    extra_body: dict[str, Any]
    settings: dict[str, str]  # for the report


def run_benchmark(benchmark: Benchmark, server: Server, files: ReportFiles) -> None:
    """Raises BatonError, with the report written, if a run was cut short or completed nothing."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each open request holds a socket
    asyncio.run(_run_all(benchmark, server, files))


async def _run_all(benchmark: Benchmark, server: Server, files: ReportFiles) -> None:
    async with server:
        model = benchmark.model or await server.first_model()
        vocab_size = await find_vocab_size(server, model, benchmark.form, benchmark.extra_body, benchmark.vocab_size)
        for index, (workload, concurrency) in enumerate(benchmark.runs):
            salt = secrets.randbits(32) if benchmark.salt is None else benchmark.salt + index
            bodies = Bodies(
                model, Prompts(workload.block_tokens, vocab_size, salt), benchmark.form, benchmark.extra_body
            )
            replay = Replay(server, workload, bodies, concurrency)
            await _watch(replay, len(workload.requests))
            settings = {"url": server.url, "model": model, "prompts": benchmark.form}
            settings |= {"vocabulary": str(vocab_size)} if benchmark.form == "token ids" else {}
            run = Run.of(
                benchmark.label or model,
                workload,
                replay.recording,
                benchmark.targets,
                simulated=False,
                settings=settings | {"salt": str(salt)} | benchmark.settings,
                cut_short=replay.cut_short,
                concurrency=concurrency,
            )
            files.add(run)
            print(f"wrote {files.json} and {files.html}", file=sys.stderr)
            show_run(run)
            if run.cut_short:
                raise BatonError(f"the run was cut short: {run.cut_short}")
            if not run.summary.completed:
                raise BatonError("no request completed")


async def _watch(replay: Replay, planned: int) -> None:
    # The handlers outlast the run, so that a second Ctrl-C cannot interrupt the writing of its report.
    stop_on_signals(replay.stop)
    progress = asyncio.create_task(show_progress(replay, planned))
    await replay.run()
    progress.cancel()
    await asyncio.wait([progress])


async def find_vocab_size(
    server: Server,
    model: str,
    form: PromptForm = "token ids",
    extra_body: dict[str, Any] | None = None,
    given: int | None = None,
) -> int:
    """By trial requests, which also find out at once what would fail every request of a long run."""
    vocab_size = given or DEFAULT_VOCAB_SIZE
    while error := await _trial_error(server, model, form, extra_body or {}, vocab_size):
        is_refused = error.startswith("HTTP 400")
        may_shrink = form == "token ids" and not given and vocab_size >= 2 * MIN_VOCAB_SIZE
        if not (is_refused and may_shrink and "vocab" in error.lower()):
            advice = "; --vocab-size, --text, --chat and --extra-body change what is sent" if is_refused else ""
            raise ServerError(f"a trial request failed: {error}{advice}")
        vocab_size //= 2
    return vocab_size


async def _trial_error(server: Server, model: str, form: PromptForm, extra: dict[str, Any], vocab_size: int) -> str:
    prompts = Prompts(_TRIAL.block_tokens, vocab_size, secrets.randbits(32))
    if form == "token ids":  # it ends with the highest id that a run may send
        extra = {"prompt": [*prompts.token_ids(_TRIAL.requests[0])[:-1], prompts.id_range[-1]]} | extra
    trial = Replay(server, _TRIAL, Bodies(model, prompts, form, extra))
    await trial.run()
    return trial.recording.records[0].error
