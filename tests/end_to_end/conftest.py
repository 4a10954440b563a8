"""One `endstop serve --in-process` with every kind of model, for all that is not about Ray."""

import pytest

from benchmarks.server import SMALL_MODEL, config_file, endstop_serve
from tests.pictures import ONE_TILE
from tests.real import POOLING_MODELS, VISION_MODEL
from tests.serving import client, http, replica, when_idle  # noqa: F401
from tests.tiny import save_checkpoint, tiny_model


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
    models = [model | {"threads": 1} for model in models]  # two would spin while other tests have the cores
    with endstop_serve(folder, "--in-process", "--config", config_file(folder, models=models)) as running:
        yield running
