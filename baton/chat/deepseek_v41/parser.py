"""Takes a streamed reply apart into reasoning, content and tool calls."""

from baton.chat.conversation import Parsed
from baton.chat.deepseek_v41.dsml import CALLS_CLOSE, CALLS_OPEN, INVOKE_CLOSE, read_call
from baton.chat.markers import MarkerWatch

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


class DeepSeekV41Parser:
    """A call is withheld until it closes, because only then is it known not to be malformed, and so content."""

    def __init__(self, *, thinking: bool, tools: bool) -> None:
        self._reasoning = MarkerWatch([THINK_CLOSE])
        self._content = MarkerWatch([f"\n\n{CALLS_OPEN}", CALLS_OPEN] if tools else [])
        self._calls = MarkerWatch([INVOKE_CLOSE, CALLS_CLOSE])
        self._state = self._reasoning if thinking else self._content
        self._opening = ""  # the block's opening tag, until the block has given a call
        self._call: list[str] = []

    def feed(self, text: str, *, last: bool) -> Parsed:
        parsed = Parsed()
        while text:
            before, marker, text = self._state.feed(text)
            self._take(before, parsed)
            if marker:
                self._cross(marker, parsed)
        if last:
            self._take(self._state.flush(), parsed)
            if self._state is self._calls and (unfinished := self._opening + "".join(self._call)).strip():
                parsed.content += unfinished
        return parsed

    def _take(self, text: str, parsed: Parsed) -> None:
        if self._state is self._content:
            parsed.content += text
        elif self._state is self._reasoning:
            parsed.reasoning += text
        else:
            self._call.append(text)

    def _cross(self, marker: str, parsed: Parsed) -> None:
        if self._state is self._reasoning:
            self._state = self._content
        elif self._state is self._content:
            self._state, self._opening = self._calls, marker
        else:
            self._close(marker, parsed)

    def _close(self, marker: str, parsed: Parsed) -> None:
        element, opening = "".join(self._call), self._opening
        self._call, self._opening = [], ""
        if marker == INVOKE_CLOSE and (call := read_call(element)):
            parsed.tool_calls.append(call)
            return
        self._state = self._content
        if marker == INVOKE_CLOSE or opening or element.strip():
            parsed.content += opening + element + marker
