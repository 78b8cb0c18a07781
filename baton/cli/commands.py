"""Arguments and dispatch. Each command imports what it needs, since torch alone takes seconds."""

import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Annotated, NamedTuple, NoReturn

import typer

from baton.cli.accept import accept
from baton.cli.admin import drain, flush, role
from baton.cli.bench import bench
from baton.cli.doctor import doctor
from baton.cli.estimate import estimate
from baton.cli.http import DEFAULT_URL, Url
from baton.cli.logs import LogLevelOption, set_log_level, start_log
from baton.cli.measure import measure
from baton.cli.on_ray import down, up
from baton.cli.simulate import simulate
from baton.config.json_schema import json_schema
from baton.config.load import load_config, load_with_policy_file, override
from baton.config.no_effect import warn_of_no_effect
from baton.config.schema import Config
from baton.errors import BatonError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Launch(NamedTuple):
    """What another Baton process tells one that it starts."""

    has_parent: bool
    local_rank: int


class _Terminated(SystemExit):
    """Raised by SIGTERM, so that clean-up runs."""


def _terminate(number: int, frame: object) -> NoReturn:
    raise _Terminated(128 + number)  # a command that was cut short has not succeeded


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"baton {metadata.version('baton-serve')}")
        raise typer.Exit


@app.callback()
def _top_level_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print Baton's version.")
    ] = False,
) -> None:
    """Conditional prefill/decode serving for language models."""


def configured(run: Callable[[Config, Launch], None]) -> None:
    """Make `run` a command with the options that every component shares."""

    @app.command(run.__name__, help=run.__doc__)
    def command(
        model: Annotated[str | None, typer.Argument(help="A hub name or a folder.", show_default=False)] = None,
        config: Annotated[Path | None, typer.Option(help="A YAML or JSON file of settings, or TensorRT-LLM's.")] = None,
        prefill: Annotated[int | None, typer.Option(help="Prefill workers; 0 serves without any.")] = None,
        decode: Annotated[int | None, typer.Option(help="Decode workers.")] = None,
        port: Annotated[int | None, typer.Option(help="HTTP port.")] = None,
        grpc_port: Annotated[int | None, typer.Option(help="gRPC port.")] = None,
        settings: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting.")] = None,
        log_level: LogLevelOption = None,
        parent: Annotated[int | None, typer.Option(hidden=True)] = None,
        local_rank: Annotated[int, typer.Option(hidden=True)] = 0,
    ) -> None:
        if parent:
            from baton.cluster.local import die_with_parent

            die_with_parent(parent)
        flags = {
            "model.name": model,
            "prefill.workers": prefill,
            "decode.workers": decode,
            "router.port": port,
            "router.grpc_port": grpc_port,
        }
        overrides = [*(settings or []), *(override(key, value) for key, value in flags.items() if value is not None)]
        overrides += start_log(run.__name__, log_level)
        load = load_with_policy_file if run.__name__ in ("serve", "router") else load_config
        loaded = load(config, overrides)
        set_log_level(loaded.log)
        if not parent:  # the launcher has already logged these warnings
            warn_of_no_effect(loaded, run.__name__, config, overrides)
        with suppress(_Terminated):  # which is how a server is meant to end
            run(loaded, Launch(bool(parent), local_rank))


@configured
def serve(config: Config, launch: Launch) -> None:
    """Run a router and its workers on this machine."""
    from baton.cli.serve import serve

    serve(config)


@configured
def router(config: Config, launch: Launch) -> None:
    """Run one router."""
    from baton.router.program import run_router

    run_router(config, awaits_launcher=launch.has_parent)


@configured
def prefill(config: Config, launch: Launch) -> None:
    """Run one prefill worker, or its ranks on this node."""
    from baton.roles import BEHAVIOURS
    from baton.worker.program import run_worker

    run_worker("prefill", BEHAVIOURS, config, launch.local_rank)


@configured
def decode(config: Config, launch: Launch) -> None:
    """Run one decode worker, or its ranks on this node."""
    from baton.roles import BEHAVIOURS
    from baton.worker.program import run_worker

    run_worker("decode", BEHAVIOURS, config, launch.local_rank)


@app.command()
def status(url: Url = DEFAULT_URL, watch: Annotated[bool, typer.Option(help="Keep it up to date.")] = False) -> None:
    """Show a running cluster's workers, links and latest routing decisions."""
    from baton.cli.status import show_status, watch_status

    (watch_status if watch else show_status)(url)


@app.command()
def chat(
    url: Url = DEFAULT_URL,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: float = 0.7,
    max_tokens: Annotated[int, typer.Option(help="The longest reply.")] = 512,
) -> None:
    """Talk to a running cluster, and see how each turn was routed."""
    from baton.cli.chat import converse

    converse(url, system, {"temperature": temperature, "max_tokens": max_tokens})


app.command()(role)
app.command()(drain)
app.command()(flush)
app.command()(up)
app.command()(down)
app.command()(doctor)
app.command()(accept)
app.command()(estimate)
app.command()(bench)
app.command()(measure)
app.command()(simulate)


@app.command()
def schema() -> None:
    """Print the JSON schema of a file of settings, for editors."""
    print(json_schema(), end="")


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with SIGINT ignored
    try:
        app(prog_name="baton")
    except BatonError as error:
        sys.exit(f"error: {error}")
