"""Lets a long run end in good order, so that it can write what it has measured."""

import asyncio
import signal
from collections.abc import Callable


def stop_on_signals(stop: Callable[[str], object]) -> None:
    """`stop` is given the reason. The handlers last as long as the event loop."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]  # nohup ignores it
    for number in (signal.SIGINT, signal.SIGTERM, *hang_up):
        asyncio.get_running_loop().add_signal_handler(number, stop, f"stopped by {number.name}")
