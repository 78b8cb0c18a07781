"""Runs the reply parser as the router does, and adds its events up."""

import json
from dataclasses import dataclass, field

from baton.chat.constraints import Constraints
from baton.chat.events import CallArguments, CallEnd, CallStart, ContentText, ReasoningText, merge_events
from baton.chat.reply_parser import ReplyParser

UNCONSTRAINED = Constraints()


@dataclass
class Parsed:
    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # (name, arguments): a dict if the call is complete, else its text
    steps: list = field(default_factory=list, compare=False, repr=False)  # the events of each piece
    reasoning_tokens: int = field(default=0, compare=False, repr=False)

    @property
    def events(self):
        return merge_events(event for step in self.steps for event in step)

    def steps_with(self, kind):
        return sum(any(isinstance(event, kind) for event in step) for step in self.steps)


def parse(pieces, form, *, cut=False, constraints=UNCONSTRAINED):
    """Also checks what the events promise: their order, no empty text, and valid JSON in a complete call."""
    parser = ReplyParser(form, constraints)
    steps = [*(parser.feed(piece) for piece in pieces), parser.finish(cut=cut)]
    assert all(getattr(event, "text", True) for step in steps for event in step)
    parsed, call = Parsed(steps=steps, reasoning_tokens=parser.reasoning_tokens), None
    for event in parsed.events:
        assert isinstance(event, CallArguments | CallEnd) == (call is not None)
        assert getattr(event, "index", len(parsed.calls)) == len(parsed.calls)
        match event:
            case ReasoningText(text):
                assert not (parsed.reasoning or parsed.content or parsed.calls)
                parsed.reasoning = text
            case ContentText(text):
                parsed.content += text
            case CallStart(_, name):
                call = name, ""
            case CallArguments(_, text):
                call = call[0], text
            case CallEnd(_, complete):
                arguments = json.loads(call[1].encode(), parse_constant=_refuse) if complete else call[1]
                assert isinstance(arguments, dict) == complete
                parsed.calls.append((call[0], arguments))
                call = None
    assert call is None and parser.calls == len(parsed.calls)
    return parsed


def parse_however_split(reply, form, **options):
    whole = parse([reply], form, **options)
    for pieces in [reply, *([reply[:at], reply[at:]] for at in range(0, len(reply), 5))]:
        assert parse(pieces, form, **options).events == whole.events
    return whole


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")
