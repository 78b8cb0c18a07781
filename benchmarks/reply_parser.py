"""Times the reply parser on replies of growing length, four characters a token: python -m benchmarks.reply_parser

A level time per token is linear in the reply. The last kinds of reply make the parser look ahead and go back.
"""

import json
import time
from collections.abc import Callable

from baton.chat.calls.formats import JSON_CALLS, LLAMA3_CALLS, XML_CALLS, CallFormat
from baton.chat.constraints import Constraints
from baton.chat.conversation import ReplyForm, ToolCall
from baton.chat.deepseek.dsml import write_calls
from baton.chat.deepseek.formats import V4Format
from baton.chat.reply_parser import ReplyParser

LENGTHS = 2000, 8000, 32_000, 128_000  # tokens
TOKEN = 4  # characters
PROSE = "The tide turns at noon, so we sail before it.\n"
CODE = 'if (a < b) { log("<b>\\n"); }\n'
FUNCTIONS = {"save": {"name": "save", "parameters": {"properties": {"text": {"type": "string"}}}}}


def xml(text: str) -> str:
    return f"<tool_call>\n<function=save>\n<parameter=text>\n{text}\n</parameter>\n</function>\n</tool_call>\n"


def as_json(value: object, key: str = "arguments") -> str:
    return json.dumps({"name": "save", key: {"text": value}})


# A format, the text that repeats, and what surrounds the repeats.
REPLIES: dict[str, tuple[CallFormat, str, Callable[[str], str]]] = {
    "prose": (XML_CALLS, PROSE, str),
    "reasoning": (XML_CALLS, PROSE, "<think>{}</think>Done.".format),
    "code as content": (JSON_CALLS, CODE, str),
    "a JSON argument": (JSON_CALLS, CODE, lambda text: f"<tool_call>\n{as_json(text)}\n</tool_call>"),
    "a Llama 3 argument": (LLAMA3_CALLS, CODE, lambda text: as_json(text, "parameters")),
    "an XML argument": (XML_CALLS, CODE, xml),
    "a DSML argument": (
        V4Format.dsml,
        CODE,
        lambda text: write_calls(V4Format.dsml, [ToolCall("save", {"text": text})]),
    ),
    "many calls": (XML_CALLS, xml("rope"), str),
    "mentions of a tag": (XML_CALLS, "The <tool_call> tag. ", str),
    "calls drafted in reasoning": (XML_CALLS, xml("rope"), "<think>{}</think>Done.".format),
    "closing tags in a value": (XML_CALLS, "a</parameter>\n</function>\n", xml),
    "calls that never close": (XML_CALLS, "See <function=save>\n<parameter=text>\nrope ", str),
    "brackets that never close": (JSON_CALLS, "[", '<tool_call>\n{{"name": "save", "arguments": {{"text": {}'.format),
    "blank lines after a call": (XML_CALLS, "\n", lambda text: f"{xml('rope')}{text}Done."),
    "blank lines in a value": (XML_CALLS, "\n", lambda text: xml(f"a</parameter>{text}b")),
}


def microseconds_a_token(call_format: CallFormat, reply: str) -> float:
    tokens = [reply[start : start + TOKEN] for start in range(0, len(reply), TOKEN)]
    parser = ReplyParser(ReplyForm("optional", call_format, FUNCTIONS, padded=True), Constraints())
    began = time.process_time()
    for token in tokens:
        parser.feed(token)
    parser.finish(cut=False)
    return (time.process_time() - began) / len(tokens) * 1e6


def main() -> None:
    print(f"{'µs a token, by tokens':28}", *(f"{length:9,}" for length in LENGTHS))
    for name, (call_format, repeated, surround) in REPLIES.items():
        replies = (surround(repeated * (length * TOKEN // len(repeated))) for length in LENGTHS)
        print(f"{name:28}", *(f"{microseconds_a_token(call_format, reply):9.1f}" for reply in replies), flush=True)


if __name__ == "__main__":
    main()
