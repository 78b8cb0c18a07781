"""A client for any server with OpenAI's API."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import msgspec
from msgspec import Struct

from baton.bench.credentials import KEY_VARIABLE, describe_untrusted, read_key
from baton.bench.records import Serving
from baton.errors import BatonError

_MAX_ERROR_CHARACTERS = 300
_MAX_EVENT_BYTES = 1 << 26


class ServerError(BatonError):
    """A request was refused, or its reply broke off or made no sense."""


class UnreachableError(ServerError):
    """No connection could be made."""


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Choice(Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None  # a chat's
    finish_reason: str | None = None

    @property
    def is_empty(self) -> bool:
        return not self.text and not any(value for name, value in (self.delta or {}).items() if name != "role")

    @property
    def only_opens(self) -> bool:
        """A chat's first chunk may name the role before any token exists."""
        return self.is_empty and bool(self.delta and self.delta.get("role")) and not self.finish_reason


class Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    baton: Serving | None = None
    error: Any = None


class Server:
    """An async context manager. It sets no limit on connections, and sends BATON_API_KEY if that is set."""

    def __init__(self, url: str, timeout_s: float) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self.url)
            is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError as error:
            raise BatonError(f"{url} is not a URL: {error}") from error
        if not is_http:
            raise BatonError(f"{url} is not an HTTP address")
        if "@" in parts.netloc:
            raise BatonError("the URL has credentials, which a report would show; set BATON_API_KEY instead")
        self._timeout_s = timeout_s

    async def __aenter__(self) -> Self:
        key = read_key()
        self._session = aiohttp.ClientSession(
            # A server may close an idle connection just as it is reused, which would count as its failure.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=self._timeout_s),
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def first_model(self) -> str:
        try:
            return str((await self.call("/v1/models"))["data"][0]["id"])
        except (LookupError, TypeError) as error:
            raise ServerError(f"{self.url}/v1/models lists no model; name one with --model") from error

    async def call(self, path: str, body: dict[str, Any] | None = None, reply_type: Any = Any) -> Any:
        async with self._open(path, None if body is None else msgspec.json.encode(body)) as response:
            return msgspec.json.decode(await response.read(), type=reply_type)

    async def stream(self, path: str, body: bytes) -> AsyncIterator[Chunk]:
        async with self._open(path, body) as response:
            pending = b""
            async for received in response.content.iter_any():
                *lines, pending = (pending + received).split(b"\n")
                if len(pending) > _MAX_EVENT_BYTES:
                    raise ServerError(f"an event is over {_MAX_EVENT_BYTES >> 20} MiB")
                for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                    if data and data != b"[DONE]":
                        chunk = msgspec.json.decode(data, type=Chunk)
                        if chunk.error:
                            raise ServerError(f"error in the stream: {_message(data)}")
                        yield chunk

    @asynccontextmanager
    async def _open(self, path: str, body: bytes | None) -> AsyncIterator[aiohttp.ClientResponse]:
        method = "GET" if body is None else "POST"
        try:
            async with self._session.request(method, self.url + path, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    message = _message(await response.read()) or response.reason
                    raise ServerError(
                        f"HTTP {response.status}: {message}" + f"; set {KEY_VARIABLE}" * (response.status == 401)
                    )
                yield response
        except aiohttp.ClientConnectorError as error:
            if isinstance(error.os_error, ssl.SSLCertVerificationError):
                raise UnreachableError(describe_untrusted(self.url, error.os_error)) from error
            raise UnreachableError(f"cannot connect to {self.url}: {error.os_error}") from error
        except TimeoutError as error:
            raise ServerError(f"no complete reply in {self._timeout_s:g} s") from error
        except (aiohttp.ClientError, OSError) as error:
            raise ServerError(f"the connection broke ({type(error).__name__})") from error
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ServerError(f"the reply is not in OpenAI's format: {error}") from error


def _message(body: bytes) -> str:
    try:
        message = str(msgspec.json.decode(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        message = body.decode(errors="replace")
    printable = "".join(each if each.isprintable() else " " for each in message[:_MAX_ERROR_CHARACTERS])
    return printable.strip()  # it must not steer a terminal
