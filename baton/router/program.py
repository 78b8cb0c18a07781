"""A router as a process."""

import asyncio
import logging
import signal

import uvloop

from baton.config.schema import Config
from baton.hub import model_folder
from baton.router.api.doors import open_doors
from baton.router.core import Router
from baton.router.links import WorkerLinks

logger = logging.getLogger(__name__)


def run_router(config: Config) -> None:
    uvloop.run(_serve(config))


async def _serve(config: Config) -> None:
    folder = model_folder(config.model.name, with_weights=False)
    links = WorkerLinks(config)
    router = Router(config.policy, links.send)
    relaying = asyncio.create_task(links.run(router.on_message, router.on_link_lost))
    stop = asyncio.Event()
    relaying.add_done_callback(lambda _: stop.set())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with open_doors(config, folder, router) as doors:
        logger.info("listening on %s: HTTP port %d, gRPC port %d", config.router.host, doors.port, doors.grpc_port)
        await stop.wait()
    if relaying.done():
        relaying.result()  # raises what ended it
    relaying.cancel()
