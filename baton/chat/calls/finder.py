"""Separates a stream of text into prose and tool calls.

A call in its usual place streams as it comes. One that may be an example (in reasoning, in a code block, in mid-line,
or to an unknown tool) is doubtful: it is withheld, and turns out to be prose if any prose follows it.
"""

import re
from collections.abc import Collection

from baton.chat.calls.argument_writer import ArgumentWriter
from baton.chat.calls.bodies import BodyReader
from baton.chat.calls.formats import CallFormat
from baton.chat.calls.heads import Head, read_head
from baton.chat.calls.loose_json import copy_value, has_member, read_key
from baton.chat.calls.parameters import Parameters
from baton.chat.calls.scanner import Reading, Scanner
from baton.chat.constraints import Constraints
from baton.chat.conversation import Function
from baton.chat.events import CallArguments, CallEnd, CallStart, ContentText, Event, ReasoningText, merge_events

_FENCE = re.compile("```+")
_PUNCTUATION = (",", ";", "]", "}")  # that models put between and after calls in JSON


class CallFinder:
    def __init__(
        self,
        call_format: CallFormat,
        functions: dict[str, Function],
        constraints: Constraints,
        prose: type[ContentText | ReasoningText],
    ) -> None:
        self._format, self._functions, self._constraints, self._prose = call_format, functions, constraints, prose
        self._starts = (*call_format.opening, *call_format.elements.call, "{")
        self._notable = {"\n", *(start[0] for start in self._starts)}
        self._scanner = Scanner()
        self._events: list[Event] = []
        self.calls = 0  # not counting doubtful ones

        self._doubtful: list[Event] = []
        self._doubtful_text: list[str] = []  # each doubtful call as it was written

        self._recent: list[str] = []  # prose since the last possible call
        self._newlines = 0  # withheld, since those before a call belong to the format
        self._has_prose = False
        self._in_code_block = False
        self._in_wrapper = False
        self._after_call = False  # whether there has been no prose since the last call

        self._in_prose = True
        self._passes_through = False
        self._reading = self._read()

    @property
    def has_doubtful_calls(self) -> bool:
        return bool(self._doubtful_text)

    def feed(self, text: str) -> list[Event]:
        if self._passes_through and text and self._notable.isdisjoint(text):  # nearly every token of prose
            self._recent.append(text)
            return [self._prose(text)]
        self._scanner.feed(text)
        next(self._reading)
        self._passes_through = self._in_prose and self._scanner.is_drained and not (self._newlines or self._after_call)
        return self._take_events()

    def end(self, *, cut: bool) -> list[Event]:
        """Doubtful calls stay withheld, for `accept_doubtful` or `reject_doubtful`."""
        self._scanner.end(cut=cut)
        next(self._reading, None)
        if cut and self._in_code_block:
            self._restore_doubtful()
        self._flush_newlines()
        return self._take_events()

    def accept_doubtful(self) -> list[Event]:
        self.calls += len(self._doubtful_text)
        events, self._doubtful, self._doubtful_text = self._doubtful, [], []
        return merge_events(events)

    def reject_doubtful(self) -> list[Event]:
        self._restore_doubtful()
        self._flush_newlines()
        return self._take_events()

    def _read(self) -> Reading[None]:
        scanner = self._scanner
        while start := (yield from scanner.copy_until(self._starts, self._add_prose)):
            self._in_prose = False
            if self._may_be_a_call(start):
                yield from self._read_call(start)
            else:
                self._add_prose(scanner.take(len(start)))
            self._in_prose = True

    def _may_be_a_call(self, start: str) -> bool:
        recent, self._recent = "".join(self._recent), []
        self._has_prose |= bool(recent.strip())
        self._in_code_block ^= len(_FENCE.findall(recent)) % 2 == 1
        if self._constraints.shapes_content and self._prose is ContentText:  # a reply is then content or calls
            return not self._has_prose and (start in self._format.opening or self._after_call)
        return self._is_at_line_start() or (start != "{" and not recent.endswith("`"))

    def _is_at_line_start(self) -> bool:
        return bool(self._newlines) or self._after_call or not self._has_prose

    def _read_call(self, start: str) -> Reading[None]:
        scanner, call_format, mark = self._scanner, self._format, self._scanner.mark()
        is_placed, is_fenced = self._is_at_line_start(), False
        if is_opened := start in call_format.opening:
            scanner.take(len(start))
            is_placed |= "\n" in (yield from scanner.skip_space()) or call_format.is_bare
            is_placed |= not call_format.elements.separator  # such a format starts no line for a call
            if is_fenced := bool((yield from scanner.accept("```json"))):
                yield from scanner.skip_space()
            if (yield from scanner.accept("[")):  # a list of calls
                yield from scanner.skip_space()
        is_wrapped = is_opened or self._in_wrapper
        is_usual = is_wrapped or (call_format.is_bare and start == "{" and not self._has_prose)
        names = self._callable(is_usual)
        head = yield from read_head(scanner, call_format, None if is_wrapped else names)
        if head is None or (head.name not in names and self._constraints.binds_calls):
            if not (scanner.cut and scanner.is_at_end and (is_usual or start != "{") and not self._in_code_block):
                # Llama's opening is a special token, which prose never shows.
                self._add_prose(scanner.since(mark).removeprefix(start if is_opened and call_format.is_bare else ""))
            return

        is_in_prose = self._prose is ReasoningText or self._in_code_block or self.has_doubtful_calls
        is_doubtful = is_in_prose or not is_placed or head.name not in names or (start == "{" and not is_usual)
        self._in_wrapper = is_wrapped
        complete = yield from self._read_body(head, is_doubtful, exact=is_usual and self._constraints.binds_calls)
        if complete or not is_doubtful:
            yield from self._skip_closings(head, is_fenced)
        if is_doubtful:
            self._doubtful_text.append("\n" * self._newlines + scanner.since(mark))
        self._newlines, self._after_call = 0, True
        if is_doubtful and not complete and not (scanner.cut and scanner.is_at_end):
            self._restore_doubtful()

    def _callable(self, is_usual: bool) -> Collection[str]:
        """A grammar constrains only calls of the usual form, so any other must be one that needs no constraint."""
        constraints = self._constraints
        if constraints.one_call and (self.calls or self.has_doubtful_calls):
            return ()
        names = constraints.allowed_tools or self._functions.keys()
        return names if is_usual and self._prose is ContentText else names - constraints.strict_tools

    def _read_body(self, head: Head, is_doubtful: bool, exact: bool) -> Reading[bool]:
        scanner, call_format, index = self._scanner, self._format, self.calls + len(self._doubtful_text)

        def emit(event: Event) -> None:
            (self._doubtful if is_doubtful else self._events).append(event)

        def write(text: str) -> None:
            if text:
                emit(CallArguments(index, text))

        self.calls += not is_doubtful
        emit(CallStart(index, head.name))
        parameters = Parameters(self._functions.get(head.name), head.name in self._constraints.strict_tools)
        reader = BodyReader(scanner, call_format, ArgumentWriter(parameters, write), exact=exact, doubtful=is_doubtful)
        complete = yield from reader.read(head)
        if not complete and not is_doubtful:  # The client gets the rest as it was written, to show to the model.
            ends = (*call_format.elements.call_end, *call_format.closing, *call_format.opening)
            yield from scanner.copy_until(ends, write)
        emit(CallEnd(index, complete))
        return complete

    def _skip_closings(self, head: Head, is_fenced: bool) -> Reading[None]:
        """Takes what is left of a call, and the whitespace after it unless prose follows."""
        scanner, call_format = self._scanner, self._format
        mark = scanner.mark()
        while head.is_json and not head.is_closed and (yield from has_member(scanner, "}", False)):
            if (yield from read_key(scanner)) is None or not (yield from copy_value(scanner, len)):
                break
            mark = scanner.mark()
        scanner.rewind(mark)
        closings = (*call_format.elements.call_end, *call_format.closing, *(_PUNCTUATION if head.is_json else ()))
        closings += ("```",) if is_fenced else ()
        while True:
            mark = scanner.mark()
            yield from scanner.skip_space()
            closing = yield from scanner.accept(*closings)
            if not closing:
                break
            if closing in call_format.closing:
                self._in_wrapper, closings = False, call_format.closing
        if not (yield from scanner.next_is(*self._starts)) and not scanner.is_at_end:
            scanner.rewind(mark)

    def _add_prose(self, text: str) -> None:
        if self._doubtful_text:
            self._restore_doubtful()
        self._in_wrapper = self._after_call = False
        if line := text.rstrip("\n"):
            shown, self._newlines = "\n" * self._newlines + line, 0
            self._recent.append(shown)
            self._events.append(self._prose(shown))
        self._newlines += len(text) - len(line)

    def _restore_doubtful(self) -> None:
        written, self._doubtful, self._doubtful_text = "".join(self._doubtful_text), [], []
        self._add_prose(written)

    def _flush_newlines(self) -> None:
        if self._newlines:
            self._events.append(self._prose("\n" * self._newlines))
            self._newlines = 0

    def _take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return merge_events(events) if len(events) > 1 else events
