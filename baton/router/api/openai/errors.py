"""OpenAI's error object."""

from typing import Any

from baton.router.api.failures import Failure


def error_body(failure: Failure) -> dict[str, Any]:
    return {"error": {"message": failure.message, "type": failure.type, "param": failure.field, "code": failure.code}}
