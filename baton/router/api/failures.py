"""What the HTTP and gRPC servers tell a client about an error."""

import logging
import traceback
from typing import NamedTuple

from grpc import StatusCode

from baton.errors import BatonError, ConflictError, OverloadedError, RequestError, UnavailableError, UnknownWorkerError

logger = logging.getLogger(__name__)

RETRY_AFTER_SECONDS = "1"
_MAX_MESSAGE = 1000  # characters


class UnknownModelError(RequestError):
    """The request names a model that is not served here."""


class ContextOverflowError(RequestError):
    """The prompt leaves too little of the context for the reply. Agents shorten their history when they see this."""

    def __init__(self, field: str, prompt_tokens: int, max_length: int) -> None:
        room = f"room for {max_length - prompt_tokens}" if max_length > prompt_tokens else "no room for a reply"
        problem = f"the maximum context length is {max_length} tokens and the prompt has {prompt_tokens}"
        super().__init__(field, f"{problem}, which leaves {room}")
        self.prompt_tokens = prompt_tokens
        self.max_length = max_length


class TooLargeError(RequestError):
    """The request's body is over a limit on its size."""


class TooSlowError(RequestError):
    """The request's body took too long to arrive."""


class UnauthenticatedError(BatonError):
    """The request has no valid API key."""


class ForbiddenError(BatonError):
    """The request may not administer the cluster."""


class DeadlineError(BatonError):
    """The request's time is up."""


class Failure(NamedTuple):
    http_status: int
    grpc_status: StatusCode
    type: str
    code: str | None = None
    message: str = ""
    field: str | None = None
    overflow: tuple[int, int] | None = None  # the tokens of a prompt that is too long, and of the context

    @property
    def is_temporary(self) -> bool:
        return self.http_status in (429, 503)


_FAILURES = {
    UnknownModelError: Failure(404, StatusCode.NOT_FOUND, "invalid_request_error", "model_not_found"),
    ContextOverflowError: Failure(400, StatusCode.INVALID_ARGUMENT, "invalid_request_error", "context_length_exceeded"),
    TooLargeError: Failure(413, StatusCode.RESOURCE_EXHAUSTED, "invalid_request_error", "request_too_large"),
    TooSlowError: Failure(408, StatusCode.DEADLINE_EXCEEDED, "invalid_request_error", "request_timeout"),
    RequestError: Failure(400, StatusCode.INVALID_ARGUMENT, "invalid_request_error"),
    UnauthenticatedError: Failure(401, StatusCode.UNAUTHENTICATED, "invalid_request_error", "invalid_api_key"),
    ForbiddenError: Failure(403, StatusCode.PERMISSION_DENIED, "invalid_request_error", "permission_denied"),
    UnknownWorkerError: Failure(404, StatusCode.NOT_FOUND, "invalid_request_error", "worker_not_found"),
    ConflictError: Failure(409, StatusCode.FAILED_PRECONDITION, "invalid_request_error", "conflict"),
    DeadlineError: Failure(504, StatusCode.DEADLINE_EXCEEDED, "server_error", "timeout"),
    OverloadedError: Failure(429, StatusCode.RESOURCE_EXHAUSTED, "rate_limit_error", "overloaded"),
    UnavailableError: Failure(503, StatusCode.UNAVAILABLE, "server_error", "unavailable"),
}


def explain(error: Exception, request_id: str) -> Failure:
    """An error that is not meant for users is logged instead of shown."""
    for kind, failure in _FAILURES.items():
        if isinstance(error, kind):
            field = _shorten(error.field) if isinstance(error, RequestError) else None
            overflow = (error.prompt_tokens, error.max_length) if isinstance(error, ContextOverflowError) else None
            return failure._replace(message=_shorten(str(error)), field=field, overflow=overflow)
    logger.error("request %s failed: %s", request_id, without_message(error))
    return Failure(500, StatusCode.INTERNAL, "server_error", message=f"internal error; see {request_id} in the log")


def _shorten(text: str) -> str:
    """A message may quote a name from the request, which can be as long as the body."""
    return text if len(text) <= _MAX_MESSAGE else f"{text[: _MAX_MESSAGE // 2]}...{text[-_MAX_MESSAGE // 2 :]}"


def without_message(error: BaseException) -> str:
    """An error's type and traceback. Its message may quote a prompt, and so stays out of the log."""
    return f"{type(error).__name__}\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}"
