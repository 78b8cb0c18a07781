"""Finds out what a chat template can write, by rendering small conversations with it."""

from collections.abc import Callable

from msgspec import Struct

from baton.chat.calls.formats import GLM_CALLS, HARMONY_CALLS, JSON_CALLS, LLAMA3_CALLS, XML_CALLS, CallFormat
from baton.chat.conversation import Function, Message, Speaker, ToolCall
from baton.chat.history import fold_system_messages, join_repeated_roles, keep_results_with_calls, one_call_a_turn
from baton.errors import RequestError

_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "Any"}}, "required": ["word"]}
_TOOL = {"name": "probe", "description": "@tool", "parameters": _PARAMETERS}
# How each format writes a call to that tool, without whitespace.
_WRITTEN_CALLS = {
    "<tool_call><function=probe><parameter=word>@1</parameter></function></tool_call>": XML_CALLS,
    '<tool_call>{"name":"probe","arguments":{"word":"@1"}}</tool_call>': JSON_CALLS,
    '<tool_call>{"arguments":{"word":"@1"},"name":"probe"}</tool_call>': JSON_CALLS,
    '{"name":"probe","parameters":{"word":"@1"}}': LLAMA3_CALLS,
    "<tool_call>probe<arg_key>word</arg_key><arg_value>@1</arg_value></tool_call>": GLM_CALLS,
    '<|message|>{"word":"@1"}<|call|>': HARMONY_CALLS,
}


class Abilities(Struct, frozen=True, kw_only=True):
    call_format: CallFormat | None
    several_calls: bool  # in one turn
    first_system: bool
    later_systems: bool  # each in its place
    repeated_roles: bool

    def arrange(self, messages: list[Message]) -> list[Message]:
        messages = keep_results_with_calls(messages)
        if not self.later_systems:
            messages = fold_system_messages(messages, keep_first=self.first_system)
        if not self.repeated_roles:
            messages = join_repeated_roles(messages)
        return messages if self.several_calls or not self.call_format else one_call_a_turn(messages)


def find_abilities(render: Callable[[list[Message], list[Function]], str]) -> Abilities:
    """`render` raises RequestError for what the template refuses."""

    def written(messages: list[Message], tools: list[Function]) -> str:
        try:
            return "".join(render(messages, tools).split())
        except RequestError:
            return ""

    def keeps(*roles: Speaker) -> bool:
        """Whether messages in these roles all appear, and in order."""
        text = written([Message(role, f"@{rank}") for rank, role in enumerate(roles)], [])
        places = [text.find(f"@{rank}") for rank in range(len(roles))]
        return places[0] >= 0 and places == sorted(places)

    def with_calls(*words: str) -> str:
        calls = [ToolCall("probe", {"word": word}, f"call_000{rank}") for rank, word in enumerate(words)]
        return written([Message("user", "Call it."), Message("assistant", "", tool_calls=calls)], [_TOOL])

    one_call = with_calls("@1")
    formats = (call_format for call, call_format in _WRITTEN_CALLS.items() if call in one_call and "@tool" in one_call)
    return Abilities(
        call_format=next(formats, None),
        several_calls="@2" in with_calls("@1", "@2"),
        first_system=keeps("system", "user") or not keeps("user"),
        later_systems=keeps("system", "system", "user", "assistant", "system", "user") or not keeps("user"),
        repeated_roles=keeps("user", "user", "assistant", "assistant", "user") or not keeps("user"),
    )
