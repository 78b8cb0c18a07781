"""Turns what a request demands of its reply into one grammar."""

from collections.abc import Mapping

from baton.chat.constraints import Constraints
from baton.chat.conversation import THINK_CLOSE, THINK_OPEN, CallSyntax, ReplyForm
from baton.chat.lark import Lark, any_of, check_property_count

_GAP = r'"\n\n"?'


def reply_grammar(form: ReplyForm, constraints: Constraints, special_tokens: Mapping[str, int]) -> str:
    """Not yet checked by llguidance. Raises GrammarError."""
    lark = Lark(special_tokens)
    return lark.grammar(f"{_reasoning(lark, form)} {_answer(lark, form, constraints)}")


def _reasoning(lark: Lark, form: ReplyForm) -> str:
    if form.reasoning == "none":
        return ""
    rest = lark.text_through(THINK_CLOSE)
    return rest if form.reasoning == "open" else f"({lark.markup(THINK_OPEN)} {rest})?"


def _answer(lark: Lark, form: ReplyForm, constraints: Constraints) -> str:
    syntax, answers = form.syntax, []
    if constraints.schema is not None and not constraints.must_call:
        check_property_count(constraints.schema)
        gap = _GAP if form.padded and form.reasoning != "none" else ""
        answers.append(f"{gap} {lark.json(constraints.schema, strict=True)}")
    if syntax:
        calls = _calls(lark, form, syntax, constraints)
        if answers or constraints.must_call:
            answers.append(f"{_GAP} {lark.markup(syntax.opening)} {calls}")
        else:
            answers += [lark.text_without(syntax.opening), f"{lark.text_through(syntax.opening)} {calls}"]
    return any_of(answers)


def _calls(lark: Lark, form: ReplyForm, syntax: CallSyntax, constraints: Constraints) -> str:
    """Everything after the first opening."""
    names = sorted(constraints.allowed_tools) or form.functions
    for name in names:
        check_property_count(form.functions[name])
    strict = constraints.strict_tools
    each = (lark.rule(syntax.call_grammar(lark, form.functions[name], name in strict)) for name in names)
    call = lark.rule(any_of(each))
    reopening = "" if syntax.block_closing else lark.markup(f"\n{syntax.opening}")
    more = "" if constraints.one_call else f"({reopening} {call})*"
    closing = lark.markup(f"\n{syntax.block_closing}") if syntax.block_closing else ""
    return f"{call} {more} {closing}"
