"""Takes a streamed reply apart by the headers of its messages.

A message is `<|start|>assistant<|channel|>NAME<|message|>BODY<|end|>`, and the prompt has begun the first. The channel
`analysis` is reasoning, and any other is content. A header with `to=functions.NAME` makes the body a call's arguments.
"""

import re

from baton.chat.calls.argument_writer import ArgumentWriter
from baton.chat.calls.bodies import BodyReader
from baton.chat.calls.formats import CallFormat
from baton.chat.calls.heads import Head
from baton.chat.calls.parameters import Parameters
from baton.chat.calls.scanner import Reading, Scanner
from baton.chat.constraints import Constraints
from baton.chat.conversation import ReplyForm
from baton.chat.events import CallArguments, CallEnd, CallStart, ContentText, Event, ReasoningText, merge_events
from baton.chat.harmony import tokens
from baton.chat.markers import MarkerWatch

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = (
    tokens.STAND_INS[each] for each in (tokens.START, tokens.CHANNEL, tokens.CONSTRAIN, tokens.MESSAGE)
)
_MARKS = frozenset(tokens.STAND_INS.values())
_MARK = re.compile(f"([{''.join(_MARKS)}])")
_HEADER_PART = re.compile(
    rf"\s*(?:{_START}(?:assistant)?|{_CHANNEL}\s*(?P<channel>\w*)|to=(?P<recipient>[\w.:/-]*)|{_CONSTRAIN}\s*\w*|json\b)"
)
_MAX_HEADER = 512  # characters; a longer one has lost its `<|message|>`


class ChannelParser:
    def __init__(self, form: ReplyForm, constraints: Constraints) -> None:
        self._form, self._strict_tools = form, constraints.strict_tools
        self._events: list[Event] = []
        self.calls = self.reasoning_tokens = 0
        # Where a client asks to see special tokens, they arrive spelt out. The first stand-in shows that they do not.
        self._spellings: MarkerWatch | None = MarkerWatch(list(tokens.STAND_INS))

        self._header: str | None = "" if form.reasoning == "optional" else None  # None within a body
        self._kind: type[ReasoningText | ContentText] = ReasoningText if form.reasoning == "open" else ContentText
        self._call: tuple[Scanner, Reading[None]] | None = None
        self._written: set[type] = set()  # the kinds of text that earlier messages had
        self._gap = ""  # to go before this message's text

    def feed(self, text: str) -> list[Event]:
        was_reasoning = self._is_reasoning
        for piece in filter(None, _MARK.split(self._with_stand_ins(text))):
            self._take(piece)
        self.reasoning_tokens += was_reasoning and self._is_reasoning
        return self._take_events()

    def finish(self, *, cut: bool) -> list[Event]:
        """`cut`: a token limit or a stop string has ended the reply, and not the model."""
        if self._spellings and (withheld := self._spellings.flush()) and not cut:
            self._take(withheld)
        self._end_message(cut)
        return self._take_events()

    @property
    def _is_reasoning(self) -> bool:
        return self._header is None and self._call is None and self._kind is ReasoningText

    def _with_stand_ins(self, text: str) -> str:
        if self._spellings is None:
            return text
        spelt, *rest = _MARK.split(text, maxsplit=1)
        pieces, token = [], "-"
        while token:
            before, token, spelt = self._spellings.feed(spelt)
            pieces += [before, tokens.STAND_INS.get(token, "")]
        if rest:
            pieces += [self._spellings.flush(), *rest]
            self._spellings = None
        return "".join(pieces)

    def _take(self, piece: str) -> None:
        """`piece` is one mark, or text without any."""
        if piece not in _MARKS:
            (self._add_to_body if self._header is None else self._add_to_header)(piece)
        elif piece == _MESSAGE:
            if self._header is not None:
                self._begin_body(self._header)
        elif self._header is not None and piece in (_CHANNEL, _CONSTRAIN):
            self._add_to_header(piece)
        elif piece != _CONSTRAIN:
            self._end_message(cut=False)
            self._header = piece if piece in (_START, _CHANNEL) else ""

    def _add_to_header(self, text: str) -> None:
        header = self._header = f"{self._header}{text}"
        if len(header) > _MAX_HEADER or not (_is_header(header) or "to=".startswith(header.lstrip())):
            self._add_to_body(self._begin_body(header[:_MAX_HEADER]) + header[_MAX_HEADER:])

    def _begin_body(self, header: str) -> str:
        """Returns what is left of the header after its known parts. That is the body, if the model began none."""
        channel, recipient, position, is_header = None, None, 0, _is_header(header)
        while is_header and (part := _HEADER_PART.match(header, position)):
            channel, recipient, position = channel or part["channel"], recipient or part["recipient"], part.end()
        self._header, self._kind = None, ReasoningText if channel == "analysis" else ContentText
        self._gap = "\n\n" if self._kind in self._written else ""
        if self._form.call_format and recipient and recipient != "assistant":
            scanner = Scanner()
            self._call = scanner, self._read_call(scanner, self._form.call_format, recipient.removeprefix("functions."))
            next(self._call[1])
        return _MARK.sub("", header[position:])

    def _add_to_body(self, text: str) -> None:
        if self._call:
            self._call[0].feed(text)
            next(self._call[1])
        elif text:
            self._events.append(self._kind(self._gap + text))
            self._written.add(self._kind)
            self._gap = ""

    def _end_message(self, cut: bool) -> None:
        if self._header and self._header.strip() and not cut:
            self._add_to_body(self._begin_body(self._header))
        if self._call:
            self._call[0].end(cut=cut)
            next(self._call[1], None)
            self._call = None

    def _read_call(self, scanner: Scanner, call_format: CallFormat, name: str) -> Reading[None]:
        index = self.calls

        def write(text: str) -> None:
            if text:
                self._events.append(CallArguments(index, text))

        self.calls += 1
        self._events.append(CallStart(index, name))
        writer = ArgumentWriter(Parameters(self._form.functions.get(name), name in self._strict_tools), write)
        yield from scanner.skip_space()
        if (first := (yield from scanner.peek())) == "{" or not (first or scanner.cut):
            head = Head(name, is_json=True, arguments=None if first else "{}")
            complete = yield from BodyReader(scanner, call_format, writer, exact=False, doubtful=False).read(head)
        else:
            complete = False
        # The client gets the rest of a garbled call as it was written, to show to the model.
        yield from scanner.copy_until((), len if complete else write)
        self._events.append(CallEnd(index, complete))

    def _take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return merge_events(events) if len(events) > 1 else events


def _is_header(text: str) -> bool:
    """Otherwise the model has answered without one."""
    return text.lstrip().startswith(("to=", *_MARKS))
