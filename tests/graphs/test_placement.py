import subprocess
import sys

import pytest

from endstop.config.server import parse_config
from graphs.placement import Placement, fit_together, place_models


@pytest.mark.parametrize(
    ("models", "cluster_gpus", "expected"),
    [
        ([{}], 0, [(0, 1)]),
        ([{}], 4, [(1, 4)]),
        ([{"device": "cuda"}], 0, [(1, 1)]),
        ([{"device": "cpu"}, {}], 2, [(0, 1), (1, 2)]),
        ([{}, {}, {}], 1, [(0.33, 1)] * 3),
        ([{"gpus": 0.5}], 2, [(0.5, 4)]),
        ([{"engine": "vllm"}], 0, [(1, 1)]),
        ([{"engine": "vllm", "device": "cpu"}], 2, [(0, 1)]),
        ([{"accelerator_type": "L4"}], 0, [(1, 1)]),
        ([{"tensor_parallel_size": 2}], 0, [(2, 1)]),
        ([{"tensor_parallel_size": 2, "gpus": 4, "engine_args": {"pipeline_parallel_size": 2}}], 9, [(4, 2)]),
        ([{"tensor_parallel_size": 2}, {}, {}], 3, [(2, 1), (0.5, 2), (0.5, 2)]),
        ([{"gpus": 0.8}, {}], 1, [(0.8, 1), (0.2, 2)]),
        ([{"gpus": 0.6}, {"gpus": 0.6}, {}], 2, [(0.6, 1), (0.6, 1), (0.4, 1)]),
        ([{"gpus": 0.7}, {"gpus": 0.2}, {"gpus": 0.1}, {}], 1, [(0.7, 1), (0.2, 1), (0.1, 2), (1, 1)]),
        ([{"autoscaling": {"min_replicas": 3}}], 0, [(0, 3)]),
    ],
)
def test_gpus_and_most_replicas(models, cluster_gpus, expected):
    config = parse_config({"models": [{"id": f"m{index}"} | model for index, model in enumerate(models)]})
    assert [(each.gpus, each.max_replicas) for each in place_models(config.models, cluster_gpus).values()] == expected


L4, H100 = {"GPU": 8, "accelerator_type:L4": 1}, {"GPU": 4, "accelerator_type:H100": 1}


@pytest.mark.parametrize(
    ("keys", "nodes", "spans"),
    [
        ({}, [H100, H100], True),
        ({}, [H100, L4], False),
        ({"accelerator_type": "H100"}, [H100, L4], True),
        ({}, [{"CPU": 8}], False),
        ({"multi_node": True}, [], True),
        ({"multi_node": False}, [H100, H100], False),
    ],
)
def test_a_model_spans_nodes_if_none_can_hold_it(keys, nodes, spans):
    model = {"id": "m", "tensor_parallel_size": 4, "engine_args": {"pipeline_parallel_size": 2}, "prefill": {}} | keys
    placements = place_models(parse_config({"models": [model]}).pools, 16, nodes)
    bundles = [1] * 8 if spans else [8]
    assert {name: [each["GPU"] for each in it.bundles] for name, it in placements.items()} == {
        "m": bundles,
        "m (prefill)": bundles,
    }


@pytest.mark.parametrize(("shares", "fits"), [([0.6, 0.6, 0.4, 0.4], True), ([0.6] * 3, False), ([2, 0.1], False)])
def test_a_fraction_does_not_straddle_two_gpus(shares, fits):
    assert fit_together([Placement(share, None, 1, 1) for share in shares], 2) == fits


@pytest.mark.parametrize(
    ("module", "forbidden"),
    [
        ("graphs.server", ["torch", "transformers"]),
        ("endstop.api.app, endstop.stages.preprocess", ["ray", "deployments"]),
    ],
)
def test_imports_point_one_way(module, forbidden):
    code = f"import sys, {module}; print(sorted(sys.modules.keys() & {forbidden}))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
