"""Deploys on a head node with no GPU, adds a node with pretend ones, and prints what Ray did. Run in a quiet Ray."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import ray
from ray import serve
from ray._private.state import available_resources_per_node
from ray.cluster_utils import Cluster

from graphs.server import build


def observe(cluster, args, port):
    serve.start(http_options={"host": "127.0.0.1", "port": port, "location": "HeadOnly"})
    serve.run(build(args))
    names = [model["name"] for model in args["models"]]
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=200, trust_env=False) as http:
        with ThreadPoolExecutor(len(names)) as pool:
            replies = pool.map(lambda name: http.post("/v1/completions", json={"model": name, "prompt": "a"}), names)
            while not (groups := list(ray.util.placement_group_table().values())):
                time.sleep(0.2)
            worker = cluster.add_node(num_cpus=1, num_gpus=4, resources={"accelerator_type:A100": 1})
            errors = [(reply.status_code, reply.json()["error"]["message"]) for reply in replies]
        replicas = http.get("/stats").json()["replicas"]
    return {
        "head": cluster.head_node.node_id,
        "worker": worker.node_id,
        "groups_before": groups,
        "groups": list(ray.util.placement_group_table().values()),
        "errors": dict(zip(names, errors, strict=True)),
        "replicas": replicas,
        "left": available_resources_per_node()[worker.node_id],
    }


if __name__ == "__main__":
    cluster = Cluster(
        initialize_head=True,
        head_node_args={"num_cpus": 1, "num_gpus": 0, "include_dashboard": False, "no_monitor": True},
    )
    try:
        ray.init(address=cluster.address, log_to_driver=False)
        print(json.dumps(observe(cluster, json.loads(sys.argv[1]), int(sys.argv[2]))), flush=True)
    finally:
        ray.shutdown()
        cluster.shutdown()
