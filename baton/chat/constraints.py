"""What a request demands of its reply."""

from typing import Any

from msgspec import Struct

from baton.chat.conversation import ReplyForm
from baton.chat.lark import Lark, check_property_count


class Constraints(Struct, frozen=True, kw_only=True):
    # At most one of these four shapes the content.
    schema: dict[str, Any] | None = None
    regex: str | None = None
    choice: tuple[str, ...] = ()
    grammar: str | None = None  # Lark or GBNF

    must_call: bool = False
    allowed_tools: frozenset[str] = frozenset()  # empty allows all
    one_call: bool = False
    strict_tools: frozenset[str] = frozenset()
    thinking_budget: int | None = None  # tokens

    @property
    def shapes_content(self) -> bool:
        given = self.schema is not None or self.regex is not None or self.grammar is not None or bool(self.choice)
        return given and not self.must_call

    @property
    def binds_calls(self) -> bool:
        return self.must_call or self.one_call or bool(self.allowed_tools or self.strict_tools)

    def needs_grammar(self, form: ReplyForm) -> bool:
        limits_thinking = self.thinking_budget is not None and form.reasoning != "none"
        return self.shapes_content or limits_thinking or (form.call_format is not None and self.binds_calls)

    def content_grammar(self, lark: Lark) -> str:
        """For constraints that shape the content."""
        if self.schema is not None:
            check_property_count(self.schema)
            return lark.json(self.schema, strict=True)
        if self.regex is not None:
            return lark.regex(self.regex)
        if self.grammar is not None:
            return lark.foreign(self.grammar)
        return lark.one_text_of(self.choice)
