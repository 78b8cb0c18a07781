"""Turns a request's constraints into one grammar for its whole reply."""

import re
from collections.abc import Collection, Mapping

from baton.chat.calls.formats import CallFormat
from baton.chat.calls.grammar import call_grammar
from baton.chat.constraints import Constraints
from baton.chat.conversation import THINK_CLOSE, THINK_OPEN, ReplyForm
from baton.chat.harmony.grammar import channel_grammar
from baton.chat.harmony.tokens import ANALYSIS, END
from baton.chat.lark import ANYTHING, Lark, any_of
from baton.chat.tokenizer import Tokenizer
from baton.sampling import ReasoningLimit

_GAP = r'"\n\n"?'


def reply_grammar(
    form: ReplyForm, constraints: Constraints, special_tokens: Mapping[str, int], eos_token_ids: Collection[int]
) -> str:
    """Not yet checked by llguidance. Raises GrammarError."""
    lark = Lark(special_tokens)
    if form.has_channels:
        return lark.grammar(channel_grammar(lark, form, constraints))
    reasoning = _reasoning(lark, form, constraints)
    if constraints.shapes_content or (form.call_format and constraints.binds_calls):
        answer = _answer(lark, form, constraints)
    elif THINK_OPEN in special_tokens:  # The answer is free, but may not reason anew beyond the budget.
        answer = lark.any_tokens_but({*eos_token_ids, special_tokens[THINK_OPEN], special_tokens.get(THINK_CLOSE)})
    else:
        answer = lark.text_without(THINK_OPEN)
    return lark.grammar(f"{reasoning} {answer}")


def reasoning_limit(
    form: ReplyForm, constraints: Constraints, special_tokens: Mapping[str, int], tokenizer: Tokenizer
) -> ReasoningLimit | None:
    """The thinking budget, unless the grammar enforces that itself."""
    opening, closing = (ANALYSIS, END) if form.has_channels else (THINK_OPEN, THINK_CLOSE)
    if constraints.thinking_budget is None or form.reasoning == "none" or closing not in special_tokens:
        return None
    before = 0 if form.reasoning == "open" else len(tokenizer.encode(opening, add_special_tokens=False))
    return ReasoningLimit(before + constraints.thinking_budget, special_tokens[closing])


def _reasoning(lark: Lark, form: ReplyForm, constraints: Constraints) -> str:
    if form.reasoning == "none":
        return ""
    budget = constraints.thinking_budget
    if budget is None:
        rest = lark.text_through(THINK_CLOSE)
    elif THINK_CLOSE in lark.special_tokens:
        # `reasoning_limit` ends it, perhaps inside a character.
        rest = f"{lark.any_bytes(without=THINK_CLOSE)} {lark.markup(THINK_CLOSE)}"
    else:  # A tag of several tokens can be found only in text, where a grammar counts characters.
        rest = lark.text_through(THINK_CLOSE, lark.regex(f"(?s:.){{0,{budget}}}"))
    if form.padded and constraints.shapes_content:  # the parser drops this gap only after reasoning
        rest += f" {_GAP}"
    return rest if form.reasoning == "open" else f"({lark.markup(THINK_OPEN)} {rest})?"


def _answer(lark: Lark, form: ReplyForm, constraints: Constraints) -> str:
    call_format, answers = form.call_format, []
    if constraints.shapes_content:
        answers.append(constraints.content_grammar(lark))
    if call_format is None:
        return any_of(answers)
    opening, calls = call_format.opening[0], _calls(lark, form, call_format, constraints)
    if call_format.is_bare and not constraints.shapes_content:  # beside shaped content, the opening tells them apart
        answers.append(calls)
    if constraints.shapes_content or constraints.must_call:
        answers.append(f"{_GAP} {lark.markup(opening)} {calls}")
    else:
        rules = [f"~{lark.regex(_bare_call_start(form))}"] if call_format.is_bare else []
        answers += [lark.text_without(opening, *rules), f"{lark.text_through(opening, *rules)} {calls}"]
    return any_of(answers)


def _calls(lark: Lark, form: ReplyForm, call_format: CallFormat, constraints: Constraints) -> str:
    """Everything after the first opening."""
    names, strict = sorted(constraints.allowed_tools) or form.functions, constraints.strict_tools
    each = (lark.rule(call_grammar(lark, call_format, form.functions[name], name in strict)) for name in names)
    call = lark.rule(any_of(each))
    if call_format.is_bare:
        return call
    closing = lark.markup(call_format.elements.separator + call_format.closing[0])
    reopening = lark.markup(call_format.elements.separator + call_format.opening[0])
    if constraints.one_call:
        return f"{call} {closing}"
    return f"{call}+ {closing}" if call_format.shared_wrapper else f"{call} {closing} ({reopening} {call} {closing})*"


def _bare_call_start(form: ReplyForm) -> str:
    """A regex for replies that the parser might take for a bare call, so that free text cannot be one."""
    names = "|".join(re.escape(name) for name in (*form.functions, "function"))
    return rf"""\s*\{{[\s,]*["'](name|type)["']\s*:\s*["']({names})["']{ANYTHING}"""
