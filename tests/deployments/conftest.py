"""One real Ray graph for this folder, started as a user would: by an installed wheel, with no checkout."""

from pathlib import Path

import pytest
import yaml

from benchmarks.server import SMALL_MODEL, config_file, running
from endstop_cli.environment import free_ports
from tests.installed import install
from tests.real import POOLING_MODELS
from tests.serving import client, http, replica, when_idle  # noqa: F401
from tests.tiny_vision import save_llava_checkpoint


@pytest.fixture(scope="package")
def server(small_folder, real_folders, tmp_path_factory):
    folder, (port,) = tmp_path_factory.mktemp("graph"), free_ports(1)
    save_llava_checkpoint(folder / "llava")
    models = [
        {"id": SMALL_MODEL, "name": "small", "kv_cache_tokens": 16384},
        {"id": "llava", "name": "vision"},  # a path from the working folder
        {"id": POOLING_MODELS["embedder"], "name": "embedder"},
    ]
    config = config_file(folder, models=[model | {"threads": 1} for model in models], compile_timeout_s=3)
    document = yaml.safe_load(Path(config).read_text())
    application = document["applications"][0]
    application["runtime_env"]["env_vars"] = application["runtime_env"]["env_vars"] | {"OF_THE_APPLICATION": "1"}
    Path(config).write_text(yaml.safe_dump(document))
    command = [install("wheel", folder), "serve", "--config", config, "--port", str(port), "--cache-dir", "cache"]
    command.append("--verbose")
    with running(command, port, folder / "log", cwd=folder) as server:
        yield server
