"""Counts each request that has ended, and logs a line for it. The line holds no prompt, reply, key or query string."""

import json
import logging
from time import monotonic

from prometheus_client import Counter

from baton.router.api.traffic import RequestContext

logger = logging.getLogger("baton.access")

RESPONSES = Counter("baton_responses", "Requests that have ended, by their outcome", ["door", "handler", "status"])

_POLLED = ("/health", "/ready", "/metrics", "/v1/cluster")
_MAX_TARGET = 200  # characters


def record(context: RequestContext, protocol: str, handler: str, status: int | str, peer: str, target: str) -> None:
    """`handler` is one of our routes or methods. `target` is what the client asked for, in the client's own words."""
    RESPONSES.labels(protocol, handler, status).inc()
    reply, context.reply = context.reply, None  # the context outlives the request, until the collector finds it
    level = logging.DEBUG if handler in _POLLED else logging.INFO
    if not logger.isEnabledFor(level):
        return
    elapsed_ms = (monotonic() - context.began) * 1000
    line = f"{peer} {protocol} {json.dumps(target[:_MAX_TARGET])} {status} {elapsed_ms:.0f}ms id={context.request_id}"
    if reply:
        usage = reply.usage()
        line += f" prompt_tokens={usage.prompt_tokens} cached_tokens={usage.cached_tokens}"
        line += f" completion_tokens={usage.completion_tokens}"
        if usage.completion_tokens:
            line += f" route={reply.served.route} worker={json.dumps(reply.served.decode_worker)}"
    logger.log(level, "%s", line)
