"""One real graph, started as a user would start it, for every test in this folder."""

import httpx
import openai
import pytest

from benchmarks.server import SMALL_MODEL, config_file, endstop_serve
from tests.pictures import ONE_TILE
from tests.real import POOLING_MODELS, VISION_MODEL
from tests.tiny import save_checkpoint, tiny_model
from tests.waiting import eventually


@pytest.fixture(scope="package")
def server(small_folder, real_folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    tiny = tiny_model("gpt_neox", vocab_size=600)
    tiny.generation_config.update(do_sample=True, top_k=1)
    cramped = {
        "id": SMALL_MODEL,
        "dtype": "float32",
        "kv_cache_tokens": 128,
        "engine_args": {"max_num_batched_tokens": 24},
    }
    models = [
        {"id": SMALL_MODEL, "name": "small", "kv_cache_tokens": 16384},  # the default follows free memory
        {"id": str(save_checkpoint(folder / "tiny", tiny)), "name": "org/tiny"},
        *(
            cramped | {"name": f"{cache}-{page_size}", "prefix_cache": cache == "radix", "page_size": page_size}
            for cache in ("radix", "chunk")
            for page_size in (1, 16)
        ),
        *({"id": model, "name": name} for name, model in POOLING_MODELS.items()),
        {"id": VISION_MODEL, "name": "vision", "processor_args": ONE_TILE, "kv_cache_tokens": 1024},
    ]
    with endstop_serve(folder, "--config", config_file(folder, models=models, compile_timeout_s=3)) as running:
        yield running


@pytest.fixture(scope="package")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=120)


@pytest.fixture(scope="package")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture(scope="package")
def replica(server):
    return server.replica


@pytest.fixture(scope="package")
def when_idle(replica):
    def idle(name):
        stats = replica(name)
        return stats["running"] + stats["waiting"] == 0 and stats

    return lambda name: eventually(lambda: idle(name))
