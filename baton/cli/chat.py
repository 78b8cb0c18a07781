"""`baton chat`."""

import json
import re
import sys
from contextlib import suppress
from typing import Any

from baton.cli.http import RefusedError, call

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a reply must not steer the terminal


def converse(url: str, system: str | None, options: dict[str, Any]) -> None:
    for path in "/ready", "/v1/models":  # /v1/models also checks the API key
        with call(url, path):
            pass
    interactive = sys.stdin.isatty()
    if interactive:
        import readline  # noqa: F401  (gives input() its line editing)

        print("Ctrl-C cuts a reply short. Ctrl-D leaves.")
    history = [{"role": "system", "content": system}] if system else []
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if text := input("> " if interactive else "").strip():
                turn = {"role": "user", "content": text}
                try:
                    reply = _stream_reply(url, {"messages": [*history, turn], "stream": True, **options})
                except RefusedError as error:
                    if not interactive:
                        raise
                    print(f"error: {error}", file=sys.stderr)
                else:
                    history += [turn, {"role": "assistant", "content": reply}]
    if interactive:
        print()


def _stream_reply(url: str, body: dict[str, Any]) -> str:
    reply, served = "", None
    with suppress(KeyboardInterrupt), call(url, "/v1/chat/completions", body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise RefusedError(chunk["error"]["message"])
                served = chunk.get("baton", served)
                for choice in chunk["choices"]:
                    content = choice["delta"].get("content") or ""
                    shown = (choice["delta"].get("reasoning_content") or "") + content
                    print(_CONTROL_CHARACTERS.sub("", shown), end="", flush=True)
                    reply += content
    print()
    if served:
        route = "[{route}: {reason}, {uncached_tokens} uncached tokens, {transferred_bytes:,} bytes transferred]"
        print(route.format(**served), file=sys.stderr)
    return reply
