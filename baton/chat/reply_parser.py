"""Takes a streamed reply apart into reasoning, content and tool calls."""

from baton.chat.calls.finder import CallFinder
from baton.chat.constraints import Constraints
from baton.chat.conversation import THINK_CLOSE, THINK_OPEN, ReplyForm
from baton.chat.events import ContentText, Event, ReasoningText
from baton.chat.harmony.parser import ChannelParser
from baton.chat.markers import MarkerWatch

_MAX_LEADING_SPACE = 4  # characters before the tag that opens reasoning


class ReplyParser:
    """Merged, its events do not depend on how the reply was split. Its time is linear in the reply's length."""

    def __init__(self, form: ReplyForm, constraints: Constraints) -> None:
        """`constraints` are those that the reply's grammar enforces."""
        self._parser = (ChannelParser if form.has_channels else TagParser)(form, constraints)
        self.feed, self.finish = self._parser.feed, self._parser.finish

    @property
    def calls(self) -> int:
        return self._parser.calls

    @property
    def reasoning_tokens(self) -> int:
        """If each feed is a token. The tags are not counted."""
        return self._parser.reasoning_tokens


class TagParser:
    """For a reply that is one text, with tags around its reasoning and its calls."""

    def __init__(self, form: ReplyForm, constraints: Constraints) -> None:
        self._padded = form.padded
        self._reasoning = self._content = None
        if form.call_format:
            self._content = CallFinder(form.call_format, form.functions, constraints, ContentText)
            if form.reasoning != "none":
                self._reasoning = CallFinder(form.call_format, form.functions, constraints, ReasoningText)
        self._think_close = MarkerWatch([f"\n{THINK_CLOSE}", THINK_CLOSE] if form.padded else [THINK_CLOSE])
        self._start = None if form.reasoning == "none" else ""  # withheld while it may be the opening tag
        self._is_reasoning = form.reasoning == "open"
        self._in_padding = form.padded and self._is_reasoning
        self._is_answering = form.reasoning == "none"  # whether reasoning and its padding are behind
        self._reasoning_feeds = 0
        self.reasoning_tokens = 0

    @property
    def calls(self) -> int:
        return sum(finder.calls for finder in (self._reasoning, self._content) if finder)

    def feed(self, text: str) -> list[Event]:
        if self._is_answering:
            return self._content.feed(text) if self._content else [ContentText(text)] if text else []
        if self._start is not None:
            return self._feed_start(self._start + text)
        return self._feed_reasoning(text) if self._is_reasoning else self._begin_answer(text)

    def finish(self, *, cut: bool) -> list[Event]:
        """`cut`: a token limit or a stop string has ended the reply, and not the model."""
        start, self._start = self._start, None
        events = self.feed(start) if start and not cut else []
        if self._is_reasoning:
            withheld = self._think_close.flush()
            events += self._reasoning_text("" if cut else withheld)
        for finder in self._reasoning if self._is_reasoning else None, self._content:
            events += finder.end(cut=cut) if finder else []
        for finder in self._reasoning, self._content:
            events += finder.accept_doubtful() if finder and not cut else []
        return events

    def _feed_start(self, start: str) -> list[Event]:
        tag = start.lstrip()
        if len(start) - len(tag) <= _MAX_LEADING_SPACE:
            if tag.startswith(THINK_OPEN):
                self._start, self._is_reasoning, self._in_padding = None, True, self._padded
                self._reasoning_feeds = 0
                rest = tag.removeprefix(THINK_OPEN)
                return self.feed(rest) if rest else []
            if THINK_OPEN.startswith(tag):
                self._start = start
                self._reasoning_feeds += 1
                return []
        self._start = None
        return self.feed(start)

    def _feed_reasoning(self, text: str) -> list[Event]:
        self._reasoning_feeds += 1
        before, closing, after = self._think_close.feed(self._unpadded(text) if self._in_padding else text)
        events = self._reasoning_text(before)
        if events:
            self.reasoning_tokens = self._reasoning_feeds
        if closing:
            events += self._reasoning.end(cut=False) if self._reasoning else []
            if self._reasoning and self._reasoning.has_doubtful_calls:
                self.reasoning_tokens = self._reasoning_feeds - 1
            self._is_reasoning, self._in_padding = False, self._padded
            events += self._begin_answer(after)
        return events

    def _reasoning_text(self, text: str) -> list[Event]:
        return self._reasoning.feed(text) if self._reasoning else [ReasoningText(text)] if text else []

    def _begin_answer(self, text: str) -> list[Event]:
        """Calls at the end of the reasoning were only a draft if any answer follows."""
        drafts = self._reasoning if self._reasoning and self._reasoning.has_doubtful_calls else None
        text = text.lstrip() if drafts else self._unpadded(text) if self._in_padding else text
        if not text:
            return []
        self._is_answering = True
        return (drafts.reject_doubtful() if drafts else []) + self.feed(text)

    def _unpadded(self, text: str) -> str:
        text = text.lstrip("\n")
        self._in_padding = not text
        return text
