"""The grammar of a whole reply in Harmony: reasoning, then an answer or one call."""

from baton.chat.calls.parameters import tool_schema
from baton.chat.constraints import Constraints
from baton.chat.conversation import ReplyForm
from baton.chat.harmony.tokens import ANALYSIS, CHANNEL, CONSTRAIN, END, MESSAGE, START
from baton.chat.lark import ANYTHING, Lark, any_of, check_property_count


def channel_grammar(lark: Lark, form: ReplyForm, constraints: Constraints) -> str:
    """Raises GrammarError."""
    text, following = lark.regex(ANYTHING), lark.markup(f"{END}{START}assistant")
    # How a header ends: perhaps with the body's type, which the model spells in several ways.
    typed = f'(" "? {lark.markup(CONSTRAIN)} "json" | " json")? {lark.markup(MESSAGE)}'
    content = constraints.content_grammar(lark) if constraints.shapes_content else text
    call = _call(lark, form, constraints, typed) if form.call_format else None
    if form.reasoning == "none":  # the prompt ends within the answer
        return f"{following} {call}" if call and constraints.must_call else content

    answers = [f"{lark.markup(CHANNEL + 'final')} {typed} {content}"]
    if call:
        answers = [call] if constraints.must_call else [*answers, call]
    answer = any_of(answers)
    if not (constraints.shapes_content or constraints.must_call):  # the model may first say what it is about to do
        answer = f"({lark.markup(f'{CHANNEL}commentary{MESSAGE}')} {text} {following})? {answer}"
    if constraints.thinking_budget is not None:  # a `ReasoningLimit` ends it, perhaps inside a character
        text = lark.any_bytes()
    if form.reasoning == "open":
        return f"{text} {following} {answer}"
    return f"({lark.markup(ANALYSIS)} {text} {following})? {answer}"


def _call(lark: Lark, form: ReplyForm, constraints: Constraints, typed: str) -> str:
    calls, channel = [], lark.markup(f"{CHANNEL}commentary")
    for name in sorted(constraints.allowed_tools) or form.functions:
        schema, recipient = tool_schema(form.functions[name]), lark.text(f" to=functions.{name}")
        check_property_count(schema)
        arguments = lark.json(schema | {"type": "object"}, name in constraints.strict_tools)
        calls.append(lark.rule(f"({channel} {recipient} | {recipient} {channel}) {typed} {arguments}"))
    return lark.rule(any_of(calls))
