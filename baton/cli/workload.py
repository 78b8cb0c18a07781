"""The options that describe a load, which `baton bench` and `baton simulate` share."""

import functools
import inspect
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import typer
from msgspec.structs import replace

from baton.bench.synthetic import AGENTS, Conversations, converse
from baton.bench.traces import read_trace
from baton.bench.workload import Workload
from baton.errors import BatonError

logger = logging.getLogger(__name__)

_SYNTHETIC = Conversations()
_PANEL = "Synthetic conversations, when no trace is given"
_UNITS_S = {"s": 1.0, "ms": 0.001, None: None}
_LARGEST = 1e9


def positive(value: float | list[float] | None) -> float | list[float] | None:
    for number in value if isinstance(value, list) else [] if value is None else [value]:
        if math.isnan(number) or not 1 / _LARGEST <= number <= _LARGEST:
            raise typer.BadParameter(f"{number:g} is not between {1 / _LARGEST:g} and {_LARGEST:g}")
    return value


def _load(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Load", callback=positive)


def _synthetic(text: str, field: str, *, zero_is_fine: bool = False) -> Any:
    default = f"{getattr(_SYNTHETIC, field):g}; for agents {getattr(AGENTS, field):g}"
    check = None if zero_is_fine else positive
    return typer.Option(help=text, show_default=default, rich_help_panel=_PANEL, min=0, callback=check)


class Load(NamedTuple):
    workload: Workload
    rates: list[float]
    settings: dict[str, str]  # for the report


def with_load(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command these options in place of its first parameter, which gets the `Load` that they describe."""
    shared = inspect.signature(_read_load).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def run(**options: Any) -> None:
        command(_read_load(**{name: options.pop(name) for name in shared}), **options)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*shared.values(), *own)]
    run.__dict__["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _read_load(
    trace: Annotated[
        Path | None, typer.Argument(help="A Mooncake, Bailian, Azure, BurstGPT or ShareGPT file.", show_default=False)
    ] = None,
    requests: Annotated[int | None, _load("Send only the first so many.")] = None,
    rate: Annotated[list[float] | None, _load("Mean requests per second. Repeat it for several runs.")] = None,
    prompt_scale: Annotated[float, _load("Multiplies prompt lengths, keeping what prompts share.")] = 1.0,
    output_scale: Annotated[float, _load("Multiplies reply lengths.")] = 1.0,
    max_prompt_tokens: Annotated[int | None, _load("Cut longer prompts to this, after scaling.")] = None,
    block_tokens: Annotated[
        int | None, _load("The tokens that a hash id stands for. By default, the format's.")
    ] = None,
    time_unit: Annotated[
        Literal["s", "ms"] | None,
        typer.Option(help="Of the trace's timestamps. By default, the format's.", rich_help_panel="Load"),
    ] = None,
    agents: Annotated[
        bool, typer.Option("--agents", help="Long conversations that wait for each reply.", rich_help_panel=_PANEL)
    ] = False,
    conversations: Annotated[int | None, _synthetic("How many.", "count")] = None,
    conversation_rate: Annotated[float | None, _synthetic("How many start each second.", "per_second")] = None,
    turns: Annotated[int | None, _synthetic("In each conversation.", "turns")] = None,
    pause_s: Annotated[float | None, _synthetic("Mean time from one turn to the next.", "pause_s")] = None,
    system_tokens: Annotated[int | None, _synthetic("A shared prefix.", "system_tokens", zero_is_fine=True)] = None,
    opening_tokens: Annotated[int | None, _synthetic("Mean first message.", "opening_tokens")] = None,
    follow_up_tokens: Annotated[int | None, _synthetic("Mean later message.", "follow_up_tokens")] = None,
    reply_tokens: Annotated[int | None, _synthetic("Mean reply.", "reply_tokens")] = None,
    seed: Annotated[int | None, _synthetic("Of lengths and times.", "seed", zero_is_fine=True)] = None,
) -> Load:
    given = {
        "count": conversations,
        "per_second": conversation_rate,
        "turns": turns,
        "pause_s": pause_s,
        "system_tokens": system_tokens,
        "opening_tokens": opening_tokens,
        "follow_up_tokens": follow_up_tokens,
        "reply_tokens": reply_tokens,
        "seed": seed,
    }
    shape = replace(AGENTS if agents else _SYNTHETIC, **{name: it for name, it in given.items() if it is not None})
    if trace and shape != _SYNTHETIC:
        raise BatonError("the options of synthetic conversations do not apply to a trace")
    if not trace and (block_tokens or time_unit):
        logger.warning("--block-tokens and --time-unit have no effect without a trace")
    workload = read_trace(trace, block_tokens, _UNITS_S[time_unit]) if trace else converse(shape)
    workload = workload.first(requests or len(workload.requests)).scaled(prompt_scale, output_scale)
    if max_prompt_tokens:
        workload = workload.clipped(max_prompt_tokens)
    shaping = {"prompt scale": prompt_scale, "output scale": output_scale, "max prompt tokens": max_prompt_tokens}
    settings = {name: f"{value:.10g}" for name, value in shaping.items() if value}
    return Load(workload, rate or [], settings | ({} if trace else {"shape": repr(shape)}))
