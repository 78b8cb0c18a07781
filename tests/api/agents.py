"""What the tests of the three chat APIs share: a scripted model's replies, and a reader of named events."""

import json

from tests.chat.following import follow

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
QUESTION = "Is it dry in Ghent?"


def call_text(name="weather", **arguments):
    """A call as the json-calls format writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def will_say(server, *outputs):
    """The model writes these in turn, and the last from then on, unless a request's grammar overrules it."""
    remaining = list(outputs)

    def script(generation):
        output = remaining.pop(0) if len(remaining) > 1 else remaining[0]
        return follow(server.text, generation.sampling, output)

    server.backend.script = script


def last_prompt(server):
    return server.tokenizer.decode(server.backend.generations[-1].prompt)


def named_events(response):
    """The events of a Messages or Responses stream. Each must be named after its type."""
    assert response.status_code == 200, response.text
    events = []
    for block in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
