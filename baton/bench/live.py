"""Measures a running server: one run for each workload, each saved as it ends."""

import asyncio
import resource
import secrets
import signal
import sys
from typing import Any

from msgspec import Struct

from baton.bench.files import ReportFiles
from baton.bench.prompts import Prompts
from baton.bench.replay import Bodies, Replay
from baton.bench.report import Run
from baton.bench.server import Server, ServerError
from baton.bench.summary import Targets
from baton.bench.terminal import show_progress, show_run
from baton.bench.workload import Request, Workload
from baton.errors import BatonError

_TRIAL = Workload("trial", 32, (Request(0.0, 32, 2, (0,)),))


class Plan(Struct, frozen=True, kw_only=True):
    workloads: list[Workload]
    targets: Targets
    model: str | None
    label: str | None
    as_text: bool
    vocab_size: int
    salt: int | None
    extra_body: dict[str, Any]
    settings: dict[str, str]  # for the report


def run_plan(plan: Plan, server: Server, files: ReportFiles) -> None:
    """Raises BatonError, with the report written, if a run was cut short or completed nothing."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each open request holds a socket
    asyncio.run(_run_all(plan, server, files))


async def _run_all(plan: Plan, server: Server, files: ReportFiles) -> None:
    async with server:
        model = plan.model or await server.first_model()
        await _try_one_request(plan, server, model)
        for index, workload in enumerate(plan.workloads):
            salt = secrets.randbits(32) if plan.salt is None else plan.salt + index
            replay = Replay(server, workload, _bodies(plan, model, workload, salt))
            await _watch(replay, len(workload.requests))
            settings = {"url": server.url, "model": model, "prompts": "text" if plan.as_text else "token ids"}
            run = Run.of(
                plan.label or model,
                workload,
                replay.recording,
                plan.targets,
                simulated=False,
                settings=settings | {"salt": str(salt)} | plan.settings,
                cut_short=replay.cut_short,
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
    hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]  # nohup ignores it
    for number in (signal.SIGINT, signal.SIGTERM, *hang_up):
        asyncio.get_running_loop().add_signal_handler(number, replay.stop, f"stopped by {number.name}")
    progress = asyncio.create_task(show_progress(replay, planned))
    await replay.run()
    progress.cancel()
    await asyncio.wait([progress])


async def _try_one_request(plan: Plan, server: Server, model: str) -> None:
    """Finds out at once what would fail every request of a long run."""
    trial = Replay(server, _TRIAL, _bodies(plan, model, _TRIAL, secrets.randbits(32)))
    await trial.run()
    if error := trial.recording.records[0].error:
        advice = "; --vocab-size, --text and --extra-body change what is sent" if error.startswith("HTTP 400") else ""
        raise ServerError(f"a trial request failed: {error}{advice}")


def _bodies(plan: Plan, model: str, workload: Workload, salt: int) -> Bodies:
    return Bodies(model, Prompts(workload.block_tokens, plan.vocab_size, salt), plan.as_text, plan.extra_body)
