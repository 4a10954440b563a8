"""One model behind the real routes, in this process and with no Ray."""

import contextlib

import httpx

from endstop.api.app import create_app
from endstop.config import IngressConfig, ModelConfig, ServerConfig
from endstop.stages.local import LocalGraph
from endstop.stages.model import Allotment


def client_for(graph, api_keys=(), **limits):
    app = create_app(graph, 8 << 20, IngressConfig(**limits), api_keys)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://local")


class Local:
    def __init__(self, graph):
        self.graph, self.store, self.engine, self.http = graph, graph.store, graph.model.engine, client_for(graph)

    async def post(self, route, **body):
        response = await self.http.post(f"/v1/{route}", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    async def embed(self, given, **fields):
        return [each["embedding"] for each in (await self.post("embeddings", input=given, **fields))["data"]]


@contextlib.asynccontextmanager
async def serving(folder, cache_dir, **settings):
    config = ServerConfig(models=[ModelConfig(id=str(folder), device="cpu", **settings)], cache_dir=str(cache_dir))
    with contextlib.closing(await LocalGraph.start(config, Allotment(2, 2 << 30, 0))) as graph:
        yield Local(graph)
