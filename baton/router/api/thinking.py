"""Reads the ways in which clients turn thinking on or off, and limit it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton.errors import RequestError
from baton.router.api.fields import Fields

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | int
_Budget = Annotated[int, Meta(ge=-1)]  # vLLM takes -1 for no limit
_Switch = Literal["enabled", "adaptive", "between_tools", "disabled"]


class Thinking(Struct, frozen=True):
    """None leaves a setting to the model."""

    enabled: bool | None = None
    effort: str | int | None = None
    budget: int | None = None  # in tokens


def read_thinking(request: Fields, effort: str | int | None = None) -> Thinking:
    """`effort` is what the API's own field has asked for. Of several budgets, the smallest applies."""
    thinking, reasoning = request.section("thinking"), request.section("reasoning")
    switches = {request.take("enable_thinking", bool), reasoning.take("enabled", bool)}
    if "type" in thinking:
        switches.add(thinking.take("type", _Switch) != "disabled")
    switches.discard(None)
    if len(switches) > 1:
        raise RequestError("thinking", "is turned both on and off")
    efforts = {effort, request.take("reasoning_effort", Effort), reasoning.take("effort", Effort)} - {None}
    if len(efforts) > 1:
        raise RequestError("reasoning_effort", "contradicts the effort that another field asks for")
    budgets = [
        request.take("thinking_token_budget", _Budget, -1),
        thinking.take("budget_tokens", _Budget, -1),
        reasoning.take("max_tokens", _Budget, -1),
    ]
    thinking.finish()
    reasoning.finish({"exclude": None})
    return Thinking(
        enabled=switches.pop() if switches else None,
        effort=efforts.pop() if efforts else None,
        budget=min((budget for budget in budgets if budget >= 0), default=None),
    )
