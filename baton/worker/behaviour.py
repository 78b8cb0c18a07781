"""What a role adds to a worker."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING

from baton import messages as m
from baton.config.schema import Role
from baton.engine.scheduler.plan import Prefilled, Sampled

if TYPE_CHECKING:
    from baton.worker.worker import Worker


class Behaviour(ABC):
    """It turns a router's orders into sequences, and says what becomes of their results."""

    def __init__(self, worker: "Worker") -> None:
        self.worker = worker

    @abstractmethod
    def accept(self, order: m.Generate | m.Prefill) -> None:
        """Ignore the other role's, which were sent before the router heard of a change of role."""

    @abstractmethod
    def on_progress(self, event: Prefilled | Sampled) -> None: ...

    @abstractmethod
    def advance(self) -> None:
        """Called on every turn of the worker's loop."""


Behaviours = Mapping[Role, type[Behaviour]]
