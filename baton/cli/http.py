"""Calls a router's HTTP API."""

import json
import os
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Annotated, Any

import typer

from baton.errors import BatonError

Url = Annotated[str, typer.Option(help="The router's HTTP address.")]
DEFAULT_URL = "http://127.0.0.1:8000"
ADMIN_KEY_VARIABLE = "BATON_ADMIN_KEY"


class RefusedError(BatonError):
    """The router answered with an error."""


@contextmanager
def call(
    url: str, path: str, body: dict[str, Any] | None = None, variable: str = "BATON_API_KEY"
) -> Iterator[HTTPResponse]:
    """`variable` holds the key."""
    base = url.rstrip("/").removesuffix("/v1") if "://" in url else f"http://{url}"
    data = None if body is None else json.dumps(body).encode()
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise BatonError(f"{variable} must be printable ASCII")
    try:
        request = urllib.request.Request(base + path, data, {"Content-Type": "application/json"})
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        with urllib.request.urlopen(request) as response:
            yield response
    except urllib.error.HTTPError as error:
        try:
            message = json.load(error)["error"]["message"]
        except (ValueError, LookupError, TypeError):
            message = str(error)
        raise RefusedError(f"{message}; set {variable}" if error.code in (401, 403) else message) from error
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "reason", error)
        if isinstance(reason, ssl.SSLCertVerificationError):
            hint = "SSL_CERT_FILE can name the certificate to trust"
            raise BatonError(f"the certificate of {url} is not trusted ({reason.verify_message}); {hint}") from error
        raise BatonError(f"no answer from {url} ({reason}); is `baton serve` running?") from error
