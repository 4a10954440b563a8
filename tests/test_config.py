import re
from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from endstop.config.server import parse_config
from endstop.protocol.errors import ConfigError


def test_the_default_config_suits_ray_and_us():
    document = yaml.safe_load((Path(__file__).parents[1] / "serve_config.yaml").read_text())
    schema = ServeDeploySchema.model_validate(document)
    assert schema.http_options.host == "127.0.0.1"
    assert parse_config(schema.applications[0].args).models[0].name == "ibm-granite/granite-4.0-350m"


def test_names_in_other_scripts_get_deployments_of_their_own():
    config = parse_config({"models": [{"id": "a", "name": "模型"}, {"id": "a", "name": "小型"}]})
    assert [model.deployment_name for model in config.models] == ["model--u6a21-u578b", "model--u5c0f-u578b"]


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ([{"id": "a", "pagesize": 1}], "models[0].pagesize is not a known key."),
        ([{"id": "a", "autoscaling": {"max": 1}}], "models[0].autoscaling.max is not a known key."),
        ([{"name": "a"}], "models[0].id is required."),
        ([{"id": "a", "page_size": 0}], "models[0].page_size is 0, but must be greater than or equal to 1."),
        (
            [{"id": "a", "kv_cache_tokens": "16k"}],
            'kv_cache_tokens is "16k", but must be a positive integer or "auto".',
        ),
        ([{"id": "a", "device": "gpu"}], "device is \"gpu\", but must be 'auto', 'cpu' or 'cuda'."),
        ([{"id": "a", "device": "cpu", "gpus": 1}], "gpus is 1.0, but device is cpu."),
        ([{"id": "a", "autoscaling": {"min_replicas": 2, "max_replicas": 1}}], "max_replicas is 1, below"),
        ([{"id": "a/b"}, {"id": "c", "name": "a-b"}], "'a/b' and 'a-b' would share the deployment model-a-b"),
        ([{"id": "a", "device": "cpu", "accelerator_type": "L4"}], "accelerator_type is L4, but device is cpu."),
        ([{"id": "a", "gpus": 2}], "gpus is 2, but the model is split over 1. Set tensor_parallel_size"),
        ([{"id": "a", "gpus": 0.5, "tensor_parallel_size": 2}], "gpus is 0.5, but the model is split over 2."),
        ([{"id": "a", "engine": "native", "tensor_parallel_size": 2}], "does not know tensor_parallel_size."),
        ([{"id": "a", "device": "cpu", "engine_args": {"fuse": 1}}], "does not know engine_args.fuse."),
        (
            [{"id": "a", "engine_args": {"block_size": 8}}],
            "block_size is not passed to vLLM; set the model's page_size",
        ),
        ([{"id": "a", "dtype": "int8", "engine": "vllm"}], "dtype: int8 is for the native engine on a CPU."),
        ([{"id": "a.gguf", "gpus": 1}], "a GGUF file is for the native engine on a CPU. For vLLM, serve the"),
        (
            [{"id": "a", "gpus": 1, "engine_args": {"speculative_config": {"model": "b.gguf"}}}],
            "a GGUF file is for the native engine on a CPU. For vLLM, serve the",
        ),
        ([{"id": "a", "kv_dtype": "float16", "gpus": 1}], "kv_dtype: float16 is for the native engine on a CPU."),
        ([{"id": "a", "dtype": "int8", "engine_args": {"fuse": 1}}], "does not know engine_args.fuse."),
        ([{"id": "a", "device": "cpu", "prefill": {}}], "prefill hands its pages over through a kv_store."),
        ([{"id": "a", "prefix_cache": False, "kv_store": {"dir": "kv"}}], "which prefix_cache: false forbids"),
        ([{"id": "a", "kv_store": {"dir": "s3://b/kv"}}], "must be a folder's path, and no URL or variable."),
        ([{"id": "a", "multi_node": True}], "multi_node is true, but the model is not split."),
        ([{"id": "a", "multi_node": True, "kv_store": {"dir": "kv"}}], "a model with kv_store must be on one node"),
        ([{"id": "a", "prefill": None}], "prefill is empty. Write prefill: {}"),
        (["a"], 'models[0] is "a", but must be an object.'),
        ([], "models is [], but must have at least 1 item"),
    ],
)
def test_a_bad_config_names_the_key(models, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        parse_config({"models": models})
