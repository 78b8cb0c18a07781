"""What the parser makes of a reply. Reasoning comes first, calls never interleave, and no event's text is empty."""

from msgspec import Struct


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
