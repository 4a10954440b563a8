"""Two servers of the test's own, on loopback: one is listed, and the other must never be asked."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from endstop.config.server import ImageConfig
from endstop.models.images.sources import ImageError, ImageSource


@pytest.fixture
async def hosts(tmp_path):
    seen = []
    (tmp_path / "secret").write_bytes(b"secret")

    async def answer(request):
        seen.append((request.url.port, request.headers.get("Cookie")))
        targets = {"/near": "/file", "/far": str(other.make_url("/file")), "/loop": "/loop"}
        targets["/disk"] = (tmp_path / "secret").as_uri()
        if request.path in targets:
            return web.Response(status=302, headers={"Location": targets[request.path], "Set-Cookie": "a=b"})
        if request.path == "/slow":
            await asyncio.sleep(60)
        sizes = {"/file": 4, "/huge": 2000}
        return web.Response(body=b"x" * sizes[request.path]) if request.path in sizes else web.Response(status=404)

    async with RawTestServer(answer) as listed, RawTestServer(answer) as other:
        source = ImageSource(ImageConfig(allowed_hosts=[f"127.0.0.1:{listed.port}"], max_download_bytes=1000))
        yield SimpleNamespace(listed=f"http://127.0.0.1:{listed.port}", other=other, source=source, seen=seen)
    assert all(port != other.port and not cookie for port, cookie in seen)


@pytest.mark.parametrize("path", ["/file", "/near"])
async def test_a_listed_host_is_read(hosts, path):
    assert [await hosts.source.read(hosts.listed + path) for _ in range(2)] == [b"xxxx"] * 2


async def test_a_host_with_no_port_allows_any(hosts):
    assert await ImageSource(ImageConfig(allowed_hosts=["127.0.0.1"])).read(f"{hosts.listed}/file") == b"xxxx"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("{listed}/far", "It redirects to .* images.allowed_hosts"),
        ("{listed}/disk", "It redirects to .*file:"),
        ("{listed}/loop", "redirects more than 5 times"),
        ("{listed}/huge", "over the limit of 1000 bytes"),
        ("{listed}/gone", "answered 404"),
        ("http://127.0.0.1:{other}/file", "images.allowed_hosts"),
        ("{listed}@127.0.0.1:{other}/file", "images.allowed_hosts"),
        ("http://127.0.0.1:port/", "cannot be fetched"),
        ("http://127.0.0.1:99999/", "port is out of range"),
    ],
)
async def test_what_is_refused(hosts, url, cause):
    with pytest.raises(ImageError, match=cause):
        await hosts.source.read(url.format(listed=hosts.listed, other=hosts.other.port))


async def test_by_default_no_host_is_asked(hosts):
    with pytest.raises(ImageError, match="data: URLs only"):
        await ImageSource(ImageConfig()).read(f"{hosts.listed}/file")
    assert hosts.seen == []


async def test_a_host_that_stalls_is_given_up(hosts):
    with pytest.raises(ImageError, match=r"did not arrive within 0\.2 s"):
        await ImageSource(ImageConfig(allowed_hosts=["127.0.0.1"], timeout_s=0.2)).read(f"{hosts.listed}/slow")
