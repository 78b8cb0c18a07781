"""Turns what a request demands of its reply into one grammar."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from baton.chat.conversation import THINK_CLOSE, THINK_OPEN, CallSyntax, ReplyForm
from baton.chat.lark import Lark, any_of

_GAP = r'"\n\n"?'


class Demands(Struct, frozen=True):
    schema: dict[str, Any] | None = None  # of the content
    must_call: bool = False
    only_tool: str = ""
    one_call: bool = False
    strict_tools: frozenset[str] = frozenset()

    @property
    def bind_calls(self) -> bool:
        return self.must_call or self.one_call or bool(self.strict_tools)


def reply_grammar(form: ReplyForm, demands: Demands, special_tokens: Mapping[str, int]) -> str:
    """Not yet checked by llguidance. Raises GrammarError."""
    lark = Lark(special_tokens)
    return lark.grammar(f"{_reasoning(lark, form)} {_answer(lark, form, demands)}")


def _reasoning(lark: Lark, form: ReplyForm) -> str:
    if form.reasoning == "none":
        return ""
    rest = lark.text_through(THINK_CLOSE)
    return rest if form.reasoning == "open" else f"({lark.markup(THINK_OPEN)} {rest})?"


def _answer(lark: Lark, form: ReplyForm, demands: Demands) -> str:
    syntax, answers = form.syntax, []
    if demands.schema is not None and not demands.must_call:
        gap = _GAP if form.padded and form.reasoning != "none" else ""
        answers.append(f"{gap} {lark.json(demands.schema, strict=True)}")
    if syntax:
        calls = _calls(lark, form, syntax, demands)
        if answers or demands.must_call:
            answers.append(f"{_GAP} {lark.markup(syntax.opening)} {calls}")
        else:
            answers += [lark.text_without(syntax.opening), f"{lark.text_through(syntax.opening)} {calls}"]
    return any_of(answers)


def _calls(lark: Lark, form: ReplyForm, syntax: CallSyntax, demands: Demands) -> str:
    """Everything after the first opening."""
    names = [demands.only_tool] if demands.only_tool else form.functions
    each = (lark.rule(syntax.call_grammar(lark, form.functions[name], name in demands.strict_tools)) for name in names)
    call = lark.rule(any_of(each))
    reopening = "" if syntax.block_closing else lark.markup(f"\n{syntax.opening}")
    more = "" if demands.one_call else f"({reopening} {call})*"
    closing = lark.markup(f"\n{syntax.block_closing}") if syntax.block_closing else ""
    return f"{call} {more} {closing}"
