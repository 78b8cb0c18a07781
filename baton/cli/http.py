"""Calls a router's HTTP API."""

import json
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Annotated, Any

import typer

from baton.bench.credentials import KEY_VARIABLE, describe_untrusted, read_key
from baton.errors import BatonError

Url = Annotated[str, typer.Option(help="The router's HTTP address.")]
DEFAULT_URL = "http://127.0.0.1:8000"
ADMIN_KEY_VARIABLE = "BATON_ADMIN_KEY"
_ANSWER_S = 30


class RefusedError(BatonError):
    """The router answered with an error."""


@contextmanager
def call(
    url: str,
    path: str,
    body: dict[str, Any] | None = None,
    variable: str = KEY_VARIABLE,
    timeout_s: float | None = None,
) -> Iterator[HTTPResponse]:
    """`variable` holds the key."""
    base = url.rstrip("/").removesuffix("/v1") if "://" in url else f"http://{url}"
    data = None if body is None else json.dumps(body).encode()
    key = read_key(variable)
    try:
        request = urllib.request.Request(base + path, data, {"Content-Type": "application/json"})
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        with urllib.request.urlopen(request, timeout=timeout_s) as response:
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
            raise BatonError(describe_untrusted(url, reason)) from error
        raise BatonError(f"no answer from {url} ({reason}); is `baton serve` running?") from error


def read_cluster(url: str) -> dict[str, Any]:
    with call(url, "/v1/cluster", timeout_s=_ANSWER_S) as response:
        cluster = json.load(response)
    if not (isinstance(cluster, dict) and "workers" in cluster):
        raise BatonError(f"{url} is not a Baton router: its /v1/cluster lists no workers")
    return cluster
