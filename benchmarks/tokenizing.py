"""Times the prompt of a long agent conversation, and then of its next turns: python -m benchmarks.tokenizing MODEL

The times are CPU times, and cover writing the prompt in the model's chat format and tokenising it.
The text is this project's source.
"""

import argparse
import sys
import time
from array import array
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from statistics import median

from baton.chat.conversation import ChatFormat, Conversation, Message, ToolCall
from baton.chat.loading import load_model_text
from baton.hub import model_folder

NEXT_TURNS = 9


def turns(characters: int) -> Iterator[list[Message]]:
    """An agent reads a piece of a file in each. They are numbered, so that no two are alike."""
    source = "".join(path.read_text() for path in sorted((Path(__file__).parents[1] / "baton").rglob("*.py")))
    for number, start in enumerate(cycle(range(0, len(source), characters))):
        call = ToolCall("read", {"offset": start, "length": characters}, f"call_{number}")
        result = Message("tool", f"{number}: {source[start : start + characters]}", tool_call_id=call.id)
        yield [Message("assistant", f"Reading piece {number}.", tool_calls=[call]), result]


def timed(chat_format: ChatFormat, messages: list[Message], salt: str) -> tuple[array, float, float]:
    """The tokens, and the milliseconds to write the prompt and to tokenise it."""
    began = time.process_time()
    rendered = chat_format.render(Conversation(messages))
    written = time.process_time()
    tokens = chat_format.encoder.encode(rendered, salt=salt)
    return tokens, (written - began) * 1e3, (time.process_time() - written) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=200_000)
    parser.add_argument("--turn-characters", type=int, default=4000)
    arguments = parser.parse_args()
    chat_format = load_model_text(model_folder(arguments.model, with_weights=False)).chat_format
    if chat_format is None:
        sys.exit(f"{arguments.model} has no chat format")
    messages, coming = [Message("user", "Read the source.")], turns(arguments.turn_characters)
    while (count := len(timed(chat_format, messages, "growing")[0])) < arguments.tokens:
        for _ in range(1 + (arguments.tokens - count) // arguments.turn_characters):
            messages += next(coming)

    first = [timed(chat_format, messages, f"new {rank}")[1:] for rank in range(3)]
    print(f"{count:,} tokens in {len(messages):,} messages")
    later = []
    for _ in range(NEXT_TURNS):
        messages += next(coming)
        tokens, *times = timed(chat_format, messages, "new 0")
        later.append(times)
    if tokens != timed(chat_format, messages, "from scratch")[0]:
        sys.exit("the ids differ from those from scratch")
    for name, runs in ("first turn", first), ("next turn", later):
        writing, tokenising = map(median, zip(*runs, strict=True))
        print(f"{name}: {median(map(sum, runs)):.1f} ms; {writing:.1f} to write and {tokenising:.1f} to tokenise")
    print(f"next / first: {median(map(sum, later)) / median(map(sum, first)):.3f}, with the same ids as from scratch")


if __name__ == "__main__":
    main()
