"""Turns a reply's events into the output items of a response, and into the events that stream them."""

import secrets

import msgspec

from baton.chat.arguments import read_arguments
from baton.chat.events import CallArguments, CallEnd, CallStart, ContentText, Event, ReasoningText
from baton.router.api.endpoint import Json, encode, frame_of, named_event
from baton.router.api.openai.responses_tools import CUSTOM_INPUT, Tool, Toolbox
from baton.router.api.tools import new_call_id

# By an item's type: its id's prefix, and the name that its `.delta` and `.done` events share.
_ITEM_TYPES = {
    "message": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
    "tool_search_call": ("tsc", ""),
}
_CALL_TYPES = {"function": "function_call", "custom": "custom_tool_call", "tool_search": "tool_search_call"}


class OutputWriter:
    """The bytes that a method returns are the server-sent events for what it did."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.items: list[Json] = []
        self._toolbox = toolbox
        self._sequence_number = -1
        self._open_type: type[Event] | None = None  # of the events that add text to the open item
        self._texts: list[str] = []
        self._delta_head = b""  # of the open item's delta events, or empty if its text is not sent as it comes

    def event(self, name: str, /, **fields: object) -> bytes:
        self._sequence_number += 1
        return named_event({"type": f"response.{name}", **fields, "sequence_number": self._sequence_number})

    def write(self, event: Event) -> bytes:
        if isinstance(event, CallStart):
            return self.close_item("completed") + self._open_call(self._toolbox.find(event.name))
        if isinstance(event, CallEnd):
            return self.close_item("completed" if event.complete else "incomplete")
        opening = b"" if type(event) is self._open_type else self.close_item("completed") + self._open_text(type(event))
        self._texts.append(event.text)
        if not self._delta_head:
            return opening
        self._sequence_number += 1
        return b'%b%b%b,"sequence_number":%d}\n\n' % (
            opening,
            self._delta_head,
            encode(event.text),
            self._sequence_number,
        )

    def close_item(self, status: str) -> bytes:
        if self._open_type is None:
            return b""
        item, text, place = self.items[-1], "".join(self._texts), self._place()
        self._open_type, self._texts = None, []
        item["status"] = status
        events = b""
        match item["type"]:
            case "message":
                item["content"] = [_output_text(text)]
                events = self.event("output_text.done", **place, text=text, logprobs=[])
                events += self.event("content_part.done", **place, part=item["content"][0])
            case "reasoning":
                item["content"] = [{"type": "reasoning_text", "text": text}]
                events = self.event("reasoning_text.done", **place, text=text)
            case "function_call":
                item["arguments"] = text
                events = self.event("function_call_arguments.done", **place, name=item["name"], arguments=text)
            case "custom_tool_call":
                item["input"] = _custom_input(text) if status == "completed" else ""
                events = self.event("custom_tool_call_input.delta", **place, delta=item["input"])
                events += self.event("custom_tool_call_input.done", **place, input=item["input"])
            case "tool_search_call":
                item["arguments"] = msgspec.Raw(text) if status == "completed" else {}
        return events + self.event("output_item.done", output_index=place["output_index"], item=item)

    def abandon_item(self) -> None:
        """Closes the open item without events. Codex acts on an item as soon as it is reported done."""
        sequence_number = self._sequence_number
        self.close_item("incomplete")
        self._sequence_number = sequence_number

    def _open_text(self, event_type: type[Event]) -> bytes:
        if event_type is ReasoningText:
            return self._open("reasoning", ReasoningText, summary=[], content=[{"type": "reasoning_text", "text": ""}])
        events = self._open("message", ContentText, role="assistant", content=[])
        return events + self.event("content_part.added", **self._place(), part=_output_text(""))

    def _open_call(self, tool: Tool) -> bytes:
        fields: Json = {"call_id": new_call_id()}
        if tool.kind == "tool_search":
            fields |= {"execution": "client", "arguments": {}}
        else:
            fields |= {"name": tool.name, "arguments" if tool.kind == "function" else "input": ""}
        if tool.namespace:
            fields["namespace"] = tool.namespace
        events = self._open(_CALL_TYPES[tool.kind], CallArguments, **fields)
        if tool.kind != "function":
            self._delta_head = b""  # the model writes JSON, which is unwrapped once it is whole
        return events

    def _open(self, item_type: str, event_type: type[Event], **fields: object) -> bytes:
        id_prefix, event_name = _ITEM_TYPES[item_type]
        item = {"id": f"{id_prefix}_{secrets.token_hex(16)}", "type": item_type, "status": "in_progress", **fields}
        self.items.append(item)
        self._open_type = event_type
        logprobs: Json = {"logprobs": []} if item_type == "message" else {}
        empty_delta = named_event({"type": f"response.{event_name}.delta", **self._place(), **logprobs, "delta": ""})
        self._delta_head, _ = frame_of(empty_delta)
        return self.event("output_item.added", output_index=len(self.items) - 1, item=item)

    def _place(self) -> Json:
        """The fields by which an event points at the open item's text."""
        item = self.items[-1]
        place = {"item_id": item["id"], "output_index": len(self.items) - 1}
        return place | {"content_index": 0} if "content" in item else place


def _output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _custom_input(arguments: str) -> str:
    """The text that the model gave, even under another parameter's name. Failing that, all that it wrote."""
    values = read_arguments(arguments)
    text = next(iter(values.values())) if len(values) == 1 else values.get(CUSTOM_INPUT)
    return text if isinstance(text, str) else arguments
