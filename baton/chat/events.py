"""What the parser makes of a reply. Calls never interleave, and no event's text is empty.

Reasoning comes first, except in Harmony, where a model may return to it.
"""

from collections.abc import Iterable
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace


class ReasoningText(Struct, gc=False):
    text: str


class ContentText(Struct, gc=False):
    text: str


class CallStart(Struct, gc=False):
    index: int  # among the reply's calls
    name: str


class CallArguments(Struct, gc=False):
    index: int
    text: str


class CallEnd(Struct, gc=False):
    index: int
    complete: bool  # whether the arguments make a JSON object; a call that is cut off or garbled has what was written


Event = ReasoningText | ContentText | CallStart | CallArguments | CallEnd


def merge_events(events: Iterable[Event]) -> list[Event]:
    """The same events, with each run of texts of one kind as one."""
    merged: list[Event] = []
    for _, group in groupby(events, type):  # a CallEnd always lies between two calls' arguments
        run = list(group)
        texts = [event.text for event in run if not isinstance(event, CallStart | CallEnd)]
        merged += [replace(run[0], text="".join(texts))] if len(texts) > 1 else run
    return merged
