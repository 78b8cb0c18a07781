"""Reads a call's arguments, after its head."""

import re

from baton.chat.calls.argument_writer import CONTAINERS, ArgumentWriter, TextValue
from baton.chat.calls.formats import CallFormat
from baton.chat.calls.heads import Head
from baton.chat.calls.loose_json import QUOTES, WORD, copy_value, has_member, read_key, read_string, repair
from baton.chat.calls.scanner import Reading, Scanner, read_whole

_ATTRIBUTES = re.compile(r"[^<>\n]*")
_MAX_ATTRIBUTES = 1024  # characters
_NAME_AND_MARK = re.compile(r"""(?:=| name=) ?(?:"([^"]*)"|'([^']*)'|([^"']*?))(?: string=["']?(true|false)["']?)? ?""")


class BodyReader:
    """For one call. Its methods return false if the call is garbled or unfinished."""

    def __init__(
        self, scanner: Scanner, call_format: CallFormat, writer: ArgumentWriter, *, exact: bool, doubtful: bool
    ) -> None:
        """`exact`: a grammar has held the call to its format. `doubtful`: this may be prose, so a wrapper ends it."""
        self._scanner, self._format, self._elements, self._writer = scanner, call_format, call_format.elements, writer
        elements = self._elements
        # Every tag that can end a value, or that shows the value to be quoting a call.
        tags = (*elements.parameter_end, *elements.parameter, *elements.call_end)
        self._value_stops = tuple(dict.fromkeys((*tags, *(elements.newline + tag for tag in tags))))
        self._value_stops += call_format.opening if doubtful else ()
        self._exact = exact

    def read(self, head: Head) -> Reading[bool]:
        writer = self._writer
        if head.arguments is not None:
            complete = read_whole(head.arguments, self._read_object)
        else:
            complete = yield from (self._read_object(self._scanner) if head.is_json else self._read_elements())
        if complete and (inner := writer.unwrapped()):
            read_whole(inner, self._read_object)
        if not complete:
            writer.flush()
        else:
            writer.close()
        return complete

    def _read_object(self, scanner: Scanner) -> Reading[bool]:
        writer, is_first = self._writer, True
        scanner.take(1)
        while more := (yield from has_member(scanner, "}", is_first)):
            is_first = False
            if (name := (yield from read_key(scanner))) is None:
                return False
            values, character = writer.begin(name), (yield from scanner.peek())
            is_string = character in QUOTES
            if character in CONTAINERS or (is_string and "string" in values.types and not values.listed):
                if not (yield from copy_value(scanner, writer.write)):
                    return False
                continue
            # Models quote numbers, and leave the quotes off postcodes.
            mark = scanner.mark()
            text = yield from (read_string(scanner) if is_string else scanner.take_run(WORD))
            if text is None or not (is_string or repair(text)):
                writer.write(scanner.since(mark))
                return False
            value = TextValue(writer, name, values, is_string)
            value.add(text)
            value.end()
        return more is False or (yield from self._call_ends(scanner))

    def _call_ends(self, scanner: Scanner) -> Reading[bool]:
        """Takes nothing. A closing tag after a whole value shows that only the braces are missing."""
        mark = scanner.mark()
        yield from scanner.skip_space()
        closing = yield from scanner.next_is(*self._elements.call_end, *self._format.closing)
        scanner.rewind(mark)
        return bool(closing)

    def _read_elements(self) -> Reading[bool]:
        scanner, elements = self._scanner, self._elements
        if (yield from scanner.peek()) == "{" and not (yield from self._read_object(scanner)):
            return False
        while True:
            yield from scanner.skip_space()
            if (
                yield from scanner.next_is(
                    *elements.call_end, *self._format.closing, *self._format.opening, *elements.call
                )
            ):
                return True
            if scanner.is_at_end:
                return not scanner.cut
            mark = scanner.mark()
            if (tag := (yield from self._read_parameter_tag())) is None:
                if not (scanner.cut and scanner.is_at_end):
                    scanner.rewind(mark)
                return False
            if not (yield from self._read_value(*tag)):
                return False

    def _read_parameter_tag(self) -> Reading[tuple[str, bool | None] | None]:
        """The name, and whether the value is marked as a string."""
        scanner = self._scanner
        if not (yield from scanner.accept(*self._elements.parameter)):
            return None
        attributes = yield from scanner.take_run(_ATTRIBUTES, _MAX_ATTRIBUTES)
        if tags := self._elements.between_key_and_value:
            for tag in tags:
                yield from scanner.skip_space()
                if not (yield from scanner.accept(tag)):
                    return None
            return attributes.strip(), None
        found = _NAME_AND_MARK.fullmatch(attributes)
        if not found or not (yield from scanner.accept(">")):
            return None
        return found[1] or found[2] or found[3] or "", found[4] == "true" if found[4] else None

    def _read_value(self, name: str, said_string: bool | None) -> Reading[bool]:
        scanner, elements, values = self._scanner, self._elements, self._writer.begin(name)
        yield from scanner.accept(elements.newline)
        mark = scanner.mark()
        yield from scanner.skip_space()
        is_json = said_string is False or (said_string is None and "string" not in values.types)
        if is_json and CONTAINERS.get((yield from scanner.peek())) in values.types:
            complete = yield from copy_value(scanner, self._writer.write)
            if complete:
                yield from scanner.skip_space()
                yield from scanner.accept(*elements.parameter_end)
            return complete
        scanner.rewind(mark)

        value, quotes_a_call = TextValue(self._writer, name, values, said_string), False
        while (stop := (yield from scanner.copy_until(self._value_stops, value.add))) not in (
            "",
            *self._format.opening,
        ):
            tag, mark = stop.lstrip("\n"), scanner.mark()
            scanner.take(len(stop) - len(tag))
            if tag in elements.parameter_end:
                ends = yield from self._closes_value(quotes_a_call)
            else:
                may_lack_closing = not self._exact and not quotes_a_call and stop.startswith(elements.newline)
                ends = may_lack_closing and (yield from self._follows_value())
            scanner.rewind(mark)
            if ends:
                scanner.take(len(stop) if tag in elements.parameter_end else 0)
                value.end()
                return True
            value.add(scanner.take(len(stop)))
            quotes_a_call |= tag in elements.parameter
        value.abandon()
        return False

    def _closes_value(self, quotes_a_call: bool) -> Reading[bool]:
        """At a parameter's closing tag: whether it is markup, and not part of the value. What follows decides."""
        scanner, elements = self._scanner, self._elements
        following = yield from self._tag_after_closing()
        if following in elements.parameter:
            tag = yield from self._read_parameter_tag()
            return scanner.is_at_end or (tag is not None and (not quotes_a_call or self._writer.expects(tag[0])))
        if not following:
            return scanner.is_at_end
        # The call seems to end here. It does not if the value is closed again before another value or call begins.
        stops = (*elements.parameter_end, *elements.parameter, *elements.call)
        while (yield from scanner.copy_until(stops, len)) in elements.parameter_end:
            if (yield from self._tag_after_closing()):
                return False
        return True

    def _tag_after_closing(self) -> Reading[str]:
        """Takes a parameter's closing tag. Returns the tag that comes next, if it is one that belongs there."""
        scanner, elements = self._scanner, self._elements
        yield from scanner.accept(*elements.parameter_end)
        yield from scanner.skip_space()
        return (yield from scanner.next_is(*elements.parameter, *elements.call_end, *self._format.closing))

    def _follows_value(self) -> Reading[bool]:
        """Whether the model has left out a closing tag: a parameter that is still due comes next, or the call's end."""
        scanner, elements = self._scanner, self._elements
        if not (yield from scanner.accept(*elements.call_end)):
            tag = yield from self._read_parameter_tag()
            return tag is not None and self._writer.expects(tag[0])
        yield from scanner.skip_space()
        yield from scanner.accept(*self._format.closing)
        yield from scanner.skip_space()
        return bool((yield from scanner.next_is(*self._format.opening, *elements.call))) or scanner.is_at_end
