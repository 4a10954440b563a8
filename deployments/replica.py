"""What every replica has in common."""

import logging
import os
import sys
from typing import Any, ClassVar

import ray
from ray import serve


class Replica:
    role: ClassVar[str]

    def __init__(self) -> None:
        # Ray forwards the real stderr to whoever started the server. Serve has pointed `sys.stderr` at a file.
        handler = logging.StreamHandler(sys.__stderr__)
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s"))
        logger = logging.getLogger("endstop")
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)

    async def stats(self) -> dict[str, Any]:
        context = serve.get_replica_context()
        return {
            "role": self.role,
            "deployment": context.deployment,
            "replica": context.replica_id.unique_id,
            "node": ray.get_runtime_context().get_node_id(),
            "pid": os.getpid(),
        }
