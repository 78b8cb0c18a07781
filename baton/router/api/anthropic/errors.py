"""Anthropic's error object."""

from typing import Any

from baton.router.api.failures import Failure

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(failure: Failure, request_id: str) -> dict[str, Any]:
    error: dict[str, Any] = {
        "type": _TYPES.get(failure.http_status, "invalid_request_error"),
        "message": failure.message,
    }
    if failure.overflow:  # Claude Code compacts its history only when it sees these words
        prompt_tokens, max_length = failure.overflow
        error["message"] = f"prompt is too long: {prompt_tokens} tokens > {max_length - 1} maximum"
    if failure.field == "thread":  # with this code, Anthropic's clients go on without state on the server
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error, "request_id": request_id}
