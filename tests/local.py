"""One model behind the real routes, in this process and with no Ray."""

import contextlib

import httpx

from endstop.api.app import create_app
from endstop.config.model import ModelConfig
from endstop.config.server import IngressConfig, ServerConfig
from endstop.registry.store import RegistryStore
from endstop.registry.workers import WorkerPool
from endstop.stages.engine_loader import ReplicaResources
from endstop.stages.local import LocalGraph


def new_store(cache_dir):
    return RegistryStore(cache_dir, WorkerPool(cpu_s=60))


def client_for(graph, api_keys=(), **limits):
    app = create_app(graph, IngressConfig(**limits), api_keys)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://local")


class Local:
    def __init__(self, graph):
        (self.model,), (self.vocabulary,) = graph.models.values(), graph.vocabularies.values()
        self.graph, self.store, self.engine, self.http = graph, graph.registry, self.model.engine, client_for(graph)

    async def post(self, route, **body):
        response = await self.http.post(f"/v1/{route}", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    async def embed(self, given, **fields):
        return [each["embedding"] for each in (await self.post("embeddings", input=given, **fields))["data"]]


@contextlib.asynccontextmanager
async def serving(folder, cache_dir, **settings):
    model = ModelConfig(**{"id": str(folder), "name": "model", "device": "cpu"} | settings)
    config = ServerConfig(models=[model], cache_dir=str(cache_dir))
    with contextlib.closing(await LocalGraph.start(config, ReplicaResources(1, 2 << 30, 0))) as graph:
        yield Local(graph)
