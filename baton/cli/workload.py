"""The options that describe a load, which `baton bench` and `baton simulate` share."""

import functools
import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from baton.bench.synthetic import Conversations, converse
from baton.bench.traces import MOONCAKE_BLOCK_TOKENS, read_trace
from baton.bench.workload import Workload
from baton.errors import BatonError

_SYNTHETIC = Conversations()
_LARGEST = 1e9


def positive(value: float | list[float] | None) -> float | list[float] | None:
    for number in value if isinstance(value, list) else [] if value is None else [value]:
        if math.isnan(number) or not 1 / _LARGEST <= number <= _LARGEST:
            raise typer.BadParameter(f"{number:g} is not between {1 / _LARGEST:g} and {_LARGEST:g}")
    return value


def _load(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Load", callback=positive)


def _synthetic(text: str, *, zero_is_fine: bool = False) -> Any:
    panel = "Synthetic conversations, when no trace is given"
    return typer.Option(help=text, rich_help_panel=panel, min=0, callback=None if zero_is_fine else positive)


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
    trace: Annotated[Path | None, typer.Argument(help="A Mooncake-format trace.", show_default=False)] = None,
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
) -> Load:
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
    settings = {name: f"{value:.10g}" for name, value in shaping.items() if value}
    return Load(workload, rate or [], settings | ({} if trace else {"shape": repr(shape)}))
