"""Errors whose message is written for the user."""


class BatonError(Exception):
    """Base class. The command line prints these without a traceback."""


class ConfigError(BatonError):
    """A setting is unknown, malformed or contradicts another."""


class CheckpointError(BatonError):
    """A model's files are missing, malformed or of an unsupported kind."""


class RequestError(BatonError):
    """The request is at fault: HTTP 400, INVALID_ARGUMENT."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field


class UnknownWorkerError(BatonError):
    """No ready worker has this id: HTTP 404."""


class ConflictError(BatonError):
    """An administrator's order cannot be carried out in the cluster as it is: HTTP 409."""


class UnavailableError(BatonError):
    """The cluster cannot serve the request now: HTTP 503, UNAVAILABLE."""


class OverloadedError(BatonError):
    """Every queue is full: HTTP 429, RESOURCE_EXHAUSTED."""
