"""A router as a process."""

import asyncio
import gc
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from prometheus_client import REGISTRY

from baton.chat.loading import tokenizer_digest
from baton.config.schema import Config
from baton.hub import model_folder
from baton.router.api.descriptors import raise_open_file_limit
from baton.router.api.servers import open_servers
from baton.router.background_log import logging_in_background
from baton.router.core import Router
from baton.router.links import WorkerLinks
from baton.router.metrics import WorkerGauges
from baton.router.policy_file import PolicyFile
from baton.router.tracing import Tracer

logger = logging.getLogger(__name__)
_GC_THRESHOLD = 50_000  # allocations between collections; reference counting frees nearly all that a token allocates
# The loop gives up the GIL at each system call, and while a thread is busy it waits this long to have it back.
_GIL_SWITCH_S = 0.0002


def run_router(config: Config, awaits_launcher: bool = False) -> None:
    """With `awaits_launcher`, it is not ready until SIGUSR1 tells it that all the planned workers have joined."""
    raise_open_file_limit()
    sys.setswitchinterval(_GIL_SWITCH_S)
    try:
        from uvloop import run
    except ImportError:  # it is only faster
        asyncio.run(_serve(config, awaits_launcher))
    else:
        run(_serve(config, awaits_launcher))


async def _serve(config: Config, awaits_launcher: bool) -> None:
    folder = model_folder(config.model.name, with_weights=False)
    tokenizer, links = tokenizer_digest(folder), WorkerLinks(config)
    with ExitStack() as stack:
        stack.enter_context(logging_in_background(logging.getLogger("baton")))
        if config.router.otlp_endpoint:
            tracer = stack.enter_context(closing(Tracer(config.router.otlp_endpoint)))
            router = Router(config, links.send, tracer.record, tokenizer=tokenizer)
        else:
            router = Router(config, links.send, tokenizer=tokenizer)
        router.awaits_launcher = awaits_launcher
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, setattr, router, "awaits_launcher", False)
        REGISTRY.register(WorkerGauges(router.members, router.demand))
        relaying = asyncio.create_task(links.run(router.on_message, router.on_link_lost, _ticker(router, config)))
        stack.callback(relaying.cancel)
        interrupted, terminated = _on_signal(signal.SIGINT), _on_signal(signal.SIGTERM)
        async with open_servers(config, folder, router, links.descriptors) as servers:
            gc.freeze()  # otherwise each full collection would walk all imported modules, and pause every stream
            gc.set_threshold(_GC_THRESHOLD)
            logger.info(
                "listening on %s: HTTP port %d, gRPC port %d", config.router.host, servers.port, servers.grpc_port
            )
            await _first(relaying, interrupted, terminated)
            if terminated.done():
                logger.info("draining")
                await _first(relaying, interrupted, asyncio.create_task(servers.drain(config.router.drain_s)))
        if relaying.done():
            relaying.result()  # raises what ended it


def _ticker(router: Router, config: Config) -> Callable[[], None]:
    if not config.policy.file:
        return router.tick
    followed = PolicyFile(config.policy)

    def tick() -> None:
        if followed.refresh():
            router.set_policy(followed.policy)
        router.tick()

    return tick


def _on_signal(number: int) -> asyncio.Task[Any]:
    event = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(number, event.set)
    return asyncio.create_task(event.wait())


async def _first(*tasks: asyncio.Task[Any]) -> None:
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
