"""One model behind the real routes, in this process and with no Ray."""

import contextlib

import httpx

from endstop.api.app import create_app
from endstop.config import ModelConfig, ServerConfig
from endstop.models.recipes import model_facts
from endstop.registry.store import RegistryStore
from endstop.stages.model import Allotment, start_engine
from endstop.stages.postprocess import postprocess
from endstop.stages.preprocess import Preprocessor


class Local:
    def __init__(self, store, preprocessor, engine, vocabulary):
        self.store, self.engine, self._vocabulary = store, engine, vocabulary
        self.prepare, self.prepare_pooling = preprocessor.prepare, preprocessor.prepare_pooling
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(create_app(self, 8 << 20)), base_url="http://local")

    def stream(self, choice):
        return postprocess(choice, self._vocabulary, self.engine.generate(choice.generation))

    async def pool(self, job):
        return await self.engine.pool(job.request)

    async def post(self, route, **body):
        response = await self.http.post(f"/v1/{route}", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    async def embed(self, given, **fields):
        return [each["embedding"] for each in (await self.post("embeddings", input=given, **fields))["data"]]


@contextlib.asynccontextmanager
async def serving(folder, cache_dir, **settings):
    config, store = ModelConfig(id=str(folder), device="cpu", **settings), RegistryStore(cache_dir)

    async def ask_max_length(_):
        return engine.max_length

    preprocessor = await Preprocessor.load(ServerConfig(models=[config]), store.client, ask_max_length)
    with contextlib.closing(await start_engine(config, store.client, Allotment(2, 2 << 30, 0))) as engine:
        yield Local(store, preprocessor, engine, (await model_facts(store.client, config)).vocabulary)
