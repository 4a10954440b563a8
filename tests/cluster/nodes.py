"""Two Ray nodes on this machine, each with a pretend GPU. Deploys a config file, and again whenever it changes."""

import sys
import time
from pathlib import Path

import ray
from ray.cluster_utils import Cluster
from ray.serve.scripts import cli

if __name__ == "__main__":
    cluster = Cluster(
        initialize_head=True,
        head_node_args={"num_cpus": 1, "num_gpus": 1, "include_dashboard": False, "no_monitor": True},
    )
    cluster.add_node(num_cpus=1, num_gpus=1)
    ray.init(address=cluster.address, namespace="serve")
    path, deployed = Path(sys.argv[1]), None
    while True:
        if (text := path.read_text()) != deployed:
            cli.main(["run", "--non-blocking", str(path)], standalone_mode=False)
            deployed = text
        time.sleep(0.1)
