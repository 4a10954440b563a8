import json
import re
import tomllib
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema
from ray.util.accelerators import accelerators

from endstop.config.server import parse_config
from endstop.engines.vllm.loader import VERSION
from graphs.placement import place_models

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DOCKERFILE = (ROOT / "examples/gpu/Dockerfile").read_text()


def load(name):
    return yaml.safe_load((ROOT / "examples/gpu" / name).read_text())


def launcher_example(application=None):
    cluster = load("cluster.yaml")
    validate_config(prepare_config(cluster))  # as `ray up` does
    registry, _, image = cluster["docker"]["image"].partition("/")
    assert cluster["initialization_commands"][0].endswith(f"--password-stdin {registry}")
    assert all(node["node_config"]["ImageId"] for node in cluster["available_node_types"].values())
    (source,) = cluster["file_mounts"].values()
    nodes = [(node["resources"], node.get("max_workers", 0)) for node in cluster["available_node_types"].values()]
    return application or yaml.safe_load((ROOT / source).read_text()), nodes, {image}


def multi_node_example():
    return launcher_example(load("multi_node.yaml"))


def kuberay_example():
    spec = load("rayservice.yaml")["spec"]
    cluster, nodes = spec["rayClusterConfig"], []
    assert f"ray=={cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    containers = [group["template"]["spec"]["containers"][0] for group in groups]
    assert all("ENDSTOP_API_KEY" in [each["name"] for each in container["env"]] for container in containers)
    for group, container in zip(groups[1:], containers[1:], strict=True):
        resources = json.loads(json.loads(group["rayStartParams"]["resources"]))
        nodes.append(
            (resources | {"GPU": int(container["resources"]["limits"]["nvidia.com/gpu"])}, group["maxReplicas"])
        )
    return yaml.safe_load(spec["serveConfigV2"]), nodes, {container["image"] for container in containers}


@pytest.mark.parametrize("example", [launcher_example, kuberay_example, multi_node_example])
def test_an_example_suits_ray_and_us_and_its_nodes_can_hold_its_replicas(example):
    document, nodes, images = example()
    (application,) = ServeDeploySchema.model_validate(document, extra="forbid").applications
    assert application.args["require_api_key"]
    for placement in place_models(parse_config(application.args).pools, cluster_gpus=0).values():
        assert placement.accelerator_type in vars(accelerators).values()
        suitable = [
            (each["GPU"], count) for each, count in nodes if f"accelerator_type:{placement.accelerator_type}" in each
        ]
        if placement.spans_nodes:
            suitable = [(sum(gpus * count for gpus, count in suitable), 1)]
        assert sum(gpus // placement.gpus * count for gpus, count in suitable) >= placement.max_replicas > 1
    assert images == set(re.findall(r"docker build .* -t (\S+)", DOCKERFILE))


def test_the_image_has_every_package_and_the_vllm_that_we_test():
    copied = {source for line in re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.M) for source in line.split()}
    wheel = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert copied == {*wheel["packages"], *wheel["force-include"], "pyproject.toml", PROJECT["project"]["readme"]}
    assert PROJECT["project"]["optional-dependencies"]["vllm"] == [f"vllm=={VERSION}"]
    assert f"vllm-openai:v{VERSION}\n" in DOCKERFILE
