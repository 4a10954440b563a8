"""Ray nodes on this machine, with a pretend GPU on each but the head. Deploys a config, and replaces lost nodes."""

import sys
import time

import ray
from ray.cluster_utils import Cluster
from ray.serve.scripts import cli

if __name__ == "__main__":
    cluster = Cluster(
        initialize_head=True,
        head_node_args={"num_cpus": 1, "num_gpus": 0, "include_dashboard": False, "no_monitor": True},
    )
    for _ in range(2):
        cluster.add_node(num_cpus=1, num_gpus=1)
    ray.init(address=cluster.address, namespace="serve")
    cli.main(["run", "--non-blocking", sys.argv[1]], standalone_mode=False)
    while True:
        if ray.cluster_resources().get("GPU", 0) < 2:
            cluster.add_node(num_cpus=1, num_gpus=1, wait=False)
            time.sleep(30)
        time.sleep(0.5)
