"""Gets the bytes behind an image's URL."""

import asyncio
import base64
import binascii
from collections.abc import Sequence
from functools import cached_property
from urllib.parse import unquote_to_bytes

import httpx

from endstop.config.server import ImageConfig
from endstop.protocol.validation import quote

_MAX_REDIRECTS = 5
_DEFAULT_PORTS = {"http": 80, "https": 443}


class ImageError(Exception):
    """An error in one image. The caller adds which image it is."""


class ImageSource:
    """Reads `data:` URLs, and downloads http(s) URLs from the allowed hosts. Each redirect is checked too."""

    def __init__(self, config: ImageConfig) -> None:
        self._config = config

    async def read(self, url: str) -> bytes:
        if url[:5].lower() == "data:":
            return await asyncio.to_thread(_read_data_url, url)
        try:
            async with asyncio.timeout(self._config.timeout_s):
                return await self._download(httpx.URL(url))
        except TimeoutError:
            raise ImageError(f"{quote(url)} did not arrive within {self._config.timeout_s:g} s.") from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise ImageError(f"{quote(url)} cannot be fetched: {error or type(error).__name__}") from None

    @cached_property
    def _client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(timeout=None)

    async def _download(self, url: httpx.URL) -> bytes:
        for num_redirects in range(_MAX_REDIRECTS + 1):
            self._check(url, "It redirects to" if num_redirects else "It is")
            # A request that the client built would carry cookies from one caller's fetch to another's.
            request = httpx.Request("GET", url, headers={"User-Agent": "endstop", "Accept-Encoding": "identity"})
            response = await self._client.send(request, stream=True)
            try:
                if response.next_request is None:
                    return await self._body(response)
                url = response.next_request.url
            finally:
                await response.aclose()
        raise ImageError(f"It redirects more than {_MAX_REDIRECTS} times.")

    def _check(self, url: httpx.URL, subject: str) -> None:
        if not 0 <= (url.port or 0) <= 0xFFFF:
            raise httpx.InvalidURL("its port is out of range.")
        hosts = self._config.allowed_hosts
        if url.scheme not in _DEFAULT_PORTS or not any(name in hosts for name in _names(url)):
            rule = "data: URLs, and http(s) URLs on the hosts in" if hosts else "data: URLs only. No host is listed in"
            raise ImageError(f"{subject} {quote(str(url))}, but this server reads {rule} its images.allowed_hosts.")

    async def _body(self, response: httpx.Response) -> bytes:
        if response.status_code != httpx.codes.OK:
            raise ImageError(f"Its host answered {response.status_code} {response.reason_phrase}.")
        data = bytearray()
        async for piece in response.aiter_raw():
            data += piece
            if len(data) > self._config.max_download_bytes:
                raise ImageError(f"It is over the limit of {self._config.max_download_bytes} bytes.")
        return bytes(data)


def _names(url: httpx.URL) -> Sequence[str]:
    """Returns the `allowed_hosts` entries that would allow the URL: its host, alone or with its port."""
    host = url.raw_host.decode().lower()
    host = f"[{host}]" if ":" in host else host
    return host, f"{host}:{url.port or _DEFAULT_PORTS[url.scheme]}"


def _read_data_url(url: str) -> bytes:
    """Returns a `data:` URL's bytes. Its media type is ignored: clients often get it wrong, and the bytes tell."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise ImageError("A data: URL must have the form data:image/png;base64,DATA.")
    data = unquote_to_bytes(payload)
    if not header.lower().endswith(";base64"):
        return data
    data = b"".join(data.split()).rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), altchars=b"-_", validate=True)
    except binascii.Error as error:
        raise ImageError(f"Its base64 is broken: {error}.") from None
