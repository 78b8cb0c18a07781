"""Gets the bytes of a request's images, from data URLs or from listed hosts."""

import asyncio
import base64
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

import aiohttp
from yarl import URL

from baton.errors import ConfigError, RequestError
from baton.router.api import limits

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_HEADER = 1024  # characters
_PIECE_CHARACTERS = 2**17
_URL_SAFE_ALPHABET = bytes.maketrans(b"-_", b"+/")


class ImageSource(NamedTuple):
    url: str
    field: str

    @property
    def is_inline(self) -> bool:
        return self.url[:5].lower() == "data:"


def read_data_url(source: ImageSource) -> bytes:
    """The media type is not trusted: clients often say JPEG whatever they send."""
    url, comma = source.url, source.url.find(",", 0, _MAX_HEADER)
    if comma < 0 or not url[:comma].lower().endswith(";base64"):
        raise RequestError(source.field, "a data URL must have the form data:image/png;base64,DATA")
    decoded, left_over = [], b""
    try:
        for piece in _unquoted_pieces(url, comma + 1):
            text = left_over + piece.translate(_URL_SAFE_ALPHABET, b" \t\r\n")
            unpadded = text.rstrip(b"=")
            whole_groups = len(unpadded) - len(unpadded) % 4
            decoded.append(base64.b64decode(text[:whole_groups], validate=True))
            left_over = text[whole_groups : len(unpadded) + 1]  # one "=" is kept, so that data after it is refused
        left_over = left_over.rstrip(b"=")
        decoded.append(base64.b64decode(left_over + b"=" * (-len(left_over) % 4), validate=True))
    except ValueError:
        raise RequestError(source.field, "the data URL is not valid base64") from None
    return b"".join(decoded)


def _unquoted_pieces(url: str, start: int) -> Iterator[bytes]:
    """In pieces, because one pass over a large image would hold the GIL."""
    while start < len(url):
        stop = start + _PIECE_CHARACTERS
        if (escape := url.find("%", stop - 2, stop)) >= 0:
            stop = escape
        yield unquote_to_bytes(url[start:stop])
        start = stop


class ImageFetcher:
    def __init__(self, hosts: str) -> None:
        """`hosts` is security.image_hosts."""
        self._allowed = {_read_host(entry.strip()) for entry in hosts.split(",") if entry.strip()}

    async def fetch(self, sources: list[ImageSource]) -> dict[ImageSource, bytes]:
        """The remote ones among `sources`. No host is contacted unless all of them are listed."""
        urls = {source: self._permitted(source.url, source) for source in sources if not source.is_inline}
        if not urls:
            return {}
        files = {source: bytearray() for source in urls}
        async with aiohttp.ClientSession(
            trust_env=False,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept-Encoding": "identity"},
        ) as session:
            try:
                async with asyncio.TaskGroup() as group:
                    for source, url in urls.items():
                        group.create_task(self._download(session, url, source, files))
            except* RequestError as errors:
                raise errors.exceptions[0] from None
        return {source: bytes(data) for source, data in files.items()}

    def _permitted(self, text: str, source: ImageSource, redirected_from: URL | None = None) -> URL:
        try:
            url = redirected_from.join(URL(text)) if redirected_from else URL(text)
            host, port = url.raw_host, url.port
        except ValueError:
            raise RequestError(source.field, "is not a valid URL") from None
        if url.scheme not in ("http", "https") or not host or url.user is not None or url.password is not None:
            raise RequestError(source.field, "must be a data URL, or an http or https URL without credentials")
        if (host, port) not in self._allowed and not (url.is_default_port() and (host, None) in self._allowed):
            subject = "redirects to a host that" if redirected_from else "its host"
            raise RequestError(source.field, f"{subject} is not in security.image_hosts; send a data URL instead")
        return url

    async def _download(
        self, session: aiohttp.ClientSession, url: URL, source: ImageSource, files: dict[ImageSource, bytearray]
    ) -> None:
        try:
            async with asyncio.timeout(limits.IMAGE_FETCH_SECONDS):
                for _ in range(limits.MAX_IMAGE_REDIRECTS + 1):
                    async with session.get(url, allow_redirects=False) as response:
                        if response.status not in _REDIRECTS:
                            return await _receive(response, source, files)
                        url = self._permitted(response.headers.get("Location", ""), source, url)
        except TimeoutError:
            raise RequestError(source.field, f"was not fetched within {limits.IMAGE_FETCH_SECONDS} s") from None
        except aiohttp.ClientError as error:
            raise RequestError(source.field, f"could not be fetched ({type(error).__name__})") from None
        raise RequestError(source.field, f"redirects more than {limits.MAX_IMAGE_REDIRECTS} times")


async def _receive(response: aiohttp.ClientResponse, source: ImageSource, files: dict[ImageSource, bytearray]) -> None:
    if response.status != 200:
        raise RequestError(source.field, f"its host answered with status {response.status}")
    async for chunk in response.content.iter_any():
        files[source] += chunk
        if max(sum(map(len, files.values())), response.content_length or 0) > limits.MAX_FETCHED_BYTES:
            problem = f"the fetched images are over the limit of {limits.MAX_FETCHED_BYTES // 2**20} MiB in all"
            raise RequestError(source.field, problem)


def _read_host(entry: str) -> tuple[str, int | None]:
    try:
        url = URL(f"//{entry}")
        if url.raw_host and set(entry).isdisjoint("/@?#* "):
            return url.raw_host, url.explicit_port
    except ValueError:
        pass
    raise ConfigError(f"security.image_hosts: {entry!r} is not a host or host:port")
