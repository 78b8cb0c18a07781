"""Takes a streamed reply apart into reasoning, content and tool calls."""

from msgspec import Struct

from baton.chat.conversation import THINK_CLOSE, THINK_OPEN, CallSyntax, ReplyForm, ToolCall
from baton.chat.markers import MarkerWatch


class Parsed(Struct):
    """A stretch of a reply, taken apart."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []


class ReplyParser:
    """A call is withheld until it closes, because only then is it known not to be malformed, and so content."""

    def __init__(self, form: ReplyForm) -> None:
        syntax = form.syntax
        self._form = form
        self._reasoning = MarkerWatch([f"\n{THINK_CLOSE}", THINK_CLOSE] if form.padded else [THINK_CLOSE])
        self._content = MarkerWatch([gap + syntax.opening for gap in ("\n\n", "\n", "")] if syntax else [])
        self._calls = MarkerWatch(list(filter(None, (syntax.call_closing, syntax.block_closing))) if syntax else [])
        self._state = self._reasoning if form.reasoning == "open" else self._content
        self._start: str | None = "" if form.reasoning == "optional" else None  # held while it may open reasoning
        self._in_padding = form.padded and form.reasoning == "open"
        self._opening = ""  # the opening tag, until a call has followed it
        self._call: list[str] = []

    def feed(self, text: str, *, last: bool) -> Parsed:
        """Joined together, the results do not depend on where the reply was cut."""
        parsed = Parsed()
        if self._start is not None:
            text = self._begin(self._start + text, last)
        while text:
            if self._in_padding:
                text = text.lstrip("\n")
                self._in_padding = not text
            before, marker, text = self._state.feed(text)
            self._take(before, parsed)
            if marker:
                self._cross(marker, parsed)
        if last:
            self._take(self._state.flush(), parsed)
            if self._state is self._calls and (unfinished := self._opening + "".join(self._call)).strip():
                parsed.content += unfinished
        return parsed

    def _begin(self, start: str, last: bool) -> str:
        self._start = None
        if start.startswith(THINK_OPEN):
            self._state, self._in_padding = self._reasoning, self._form.padded
            return start.removeprefix(THINK_OPEN)
        if THINK_OPEN.startswith(start) and not last:
            self._start = start
            return ""
        return start

    def _take(self, text: str, parsed: Parsed) -> None:
        if self._state is self._content:
            parsed.content += text
        elif self._state is self._reasoning:
            parsed.reasoning += text
        else:
            self._call.append(text)

    def _cross(self, marker: str, parsed: Parsed) -> None:
        if self._state is self._reasoning:
            self._state, self._in_padding = self._content, self._form.padded
        elif self._state is self._content:
            self._state, self._opening = self._calls, marker
        elif self._form.syntax:
            self._close(self._form.syntax, marker, parsed)

    def _close(self, syntax: CallSyntax, marker: str, parsed: Parsed) -> None:
        element, opening = "".join(self._call), self._opening
        self._call, self._opening = [], ""
        if marker == syntax.call_closing and (call := syntax.read_call(element, self._form.functions)):
            parsed.tool_calls.append(call)
            self._state = self._calls if syntax.block_closing else self._content
            return
        self._state = self._content
        if marker == syntax.call_closing or opening or element.strip():
            parsed.content += opening + element + marker
