"""Rearranges a conversation's messages into an order that a format can write.

What precedes an assistant's turn comes out the same whatever follows it, so that a conversation's next prompt begins
like its last one and hits the prefix cache.
"""

from collections.abc import Callable

from msgspec.structs import replace

from baton.chat.conversation import Message


def keep_results_with_calls(messages: list[Message]) -> list[Message]:
    """Moves a system message that parts a call from its results to after them."""
    arranged: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message.role == "system" and arranged and (arranged[-1].tool_calls or arranged[-1].role == "tool"):
            waiting.append(message)
        elif message.role == "tool":
            arranged.append(message)
        else:
            arranged += [*waiting, message]
            waiting = []
    return arranged + waiting


def fold_system_messages(messages: list[Message], *, keep_first: bool) -> list[Message]:
    """For formats with one system turn at most. Later system text joins the user's text or the result beside it."""

    def is_system_text(message: Message) -> bool:
        return message.role == "system" and not message.tools

    def joins(first: Message, message: Message) -> bool:
        return is_system_text(message) and first.role in ("system", "user", "tool")

    folded = _join_runs(messages, joins)
    start = int(keep_first and bool(folded) and folded[0].role == "system")
    rest = _join_runs(folded[start:], lambda first, message: is_system_text(first) and message.role == "user")
    return folded[:start] + [replace(each, role="user") if is_system_text(each) else each for each in rest]


def join_repeated_roles(messages: list[Message]) -> list[Message]:
    """For formats in which user and assistant must take turns."""

    def joins(first: Message, message: Message) -> bool:
        return first.role == message.role != "tool" and not (first.tool_calls or message.tool_calls)

    return _join_runs(messages, joins)


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Gives each call a turn of its own, followed by its result."""
    arranged: list[Message] = []
    position = 0
    while position < len(messages):
        message, start = messages[position], position + 1
        position = start
        if len(message.tool_calls) < 2:
            arranged.append(message)
            continue
        while position < len(messages) and messages[position].role == "tool":
            position += 1
        ranks = {call.id: rank for rank, call in enumerate(message.tool_calls)}
        if len(ranks) < len(message.tool_calls):  # ids that repeat say nothing, so results count in order
            ranks = {}
        turns = [[Message("assistant", "", tool_calls=[call])] for call in message.tool_calls]
        turns[0][0] = replace(message, tool_calls=message.tool_calls[:1])
        for rank, result in enumerate(messages[start:position]):
            turns[ranks.get(result.tool_call_id, min(rank, len(turns) - 1))].append(result)
        arranged += (each for turn in turns for each in turn)
    return arranged


def _join_runs(messages: list[Message], joins: Callable[[Message, Message], bool]) -> list[Message]:
    """`joins` is given the first message of a run, and the one that might extend it."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and joins(runs[-1][0], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        replace(
            run[0], content="\n\n".join(each.content for each in run if each.content), task=run[-1].task or run[0].task
        )
        if run[1:]
        else run[0]
        for run in runs
    ]
