"""Real Ray, and GPUs that exist only in its books. So each replica is placed, and then finds that it cannot run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from endstop_cli.environment import free_ports, quiet_environment

MODELS = {
    "split": {"tensor_parallel_size": 2, "accelerator_type": "A100"},
    "whole": {"device": "cuda", "engine": "native"},
    "part": {"gpus": 0.25, "engine": "vllm"},
}

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")


@pytest.fixture(scope="module")
def seen(tiny_folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    shared = {"id": str(tiny_folder), "autoscaling": {"min_replicas": 0}}
    args = {"cache_dir": str(home), "models": [shared | {"name": name} | keys for name, keys in MODELS.items()]}
    command = [sys.executable, "-P", Path(__file__).with_name("two_nodes.py"), json.dumps(args), str(*free_ports(1))]
    result = subprocess.run(
        command, env=os.environ | quiet_environment(home), capture_output=True, text=True, timeout=400
    )
    assert result.returncode == 0, result.stderr
    return json.loads(next(line for line in result.stdout.splitlines() if line.startswith('{"head"')))


def test_models_wait_for_a_gpu_node_and_the_registry_stays_on_the_head(seen):
    nodes = {each.get("model", each["role"]): each["node"] for each in seen["replicas"]}
    assert [nodes[name] for name in (*MODELS, "registry")] == [seen["worker"]] * 3 + [seen["head"]]


def test_each_replica_holds_the_gpus_that_it_asked_for(seen):
    gpus = {each["model"]: each["gpu_ids"] for each in seen["replicas"] if each["role"] == "model"}
    assert {name: len(ids) for name, ids in gpus.items()} == {"split": 2, "whole": 1, "part": 1}
    assert len({index for ids in gpus.values() for index in ids}) == 4
    assert seen["left"]["GPU"] == 0.75


def test_a_split_model_gets_a_placement_group_on_one_node(seen):
    ((before,), (group,)) = seen["groups_before"], seen["groups"]
    assert (before["state"], group["state"], group["strategy"]) == ("PENDING", "CREATED", "STRICT_PACK")
    assert group["bundles"] == {"0": {"GPU": 2, "accelerator_type:A100": 0.001}}
    assert group["bundles_to_node_id"] == {"0": seen["worker"]}


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("split", "needs vLLM for tensor_parallel_size, but vLLM is not installed on its node. Run pip install"),
        ("whole", "Install a CUDA build of torch"),
        ("part", "needs vLLM for engine: vllm, but vLLM is not installed on its node. Run pip install"),
    ],
)
def test_no_replica_falls_back_to_the_cpu(seen, name, advice):
    status, message = seen["errors"][name]
    assert status == 503
    assert advice in message
