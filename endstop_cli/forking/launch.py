"""Starts and ends the fork servers of one local Ray."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from endstop_cli.forking import server, start_worker
from graphs.environment import CPU_MODEL_VARIABLES, REPLICA_VARIABLES

# None of Endstop's own modules, so that a new config can still bring new code.
_FOR_EVERY_WORKER = [
    *("ray.serve", "httpx", "httpcore", "prometheus_client", "uvicorn", "uvloop"),
    *("jsonschema_rs", "referencing", "jsonschema_specifications", "llguidance", "outlines_core", "regex"),
    *("PIL.Image", "safetensors", "tokenizers"),
]
_FOR_CPU_MODELS = [
    *("torch", "numba", "transformers.modeling_utils", "transformers.modeling_layers"),
    *("transformers.models.auto.modeling_auto", "transformers.models.auto.tokenization_auto"),
]


@contextlib.contextmanager
def fork_servers(home: Path, env_vars: dict[str, str]) -> Iterator[None]:
    """Runs the fork servers for an application whose `runtime_env` has `env_vars`. Enter it before Ray starts.

    A worker that comes while they are still importing waits for them.
    """
    os.environ[start_worker.FOLDER_VARIABLE] = str(home)
    # macOS's own libraries do not survive a fork, and only Ray's own start expands a value such as ${HOME}.
    if sys.platform != "linux" or any("$" in value for value in env_vars.values()):
        yield
        return
    os.environ.update(REPLICA_VARIABLES)  # so that Serve's own actors differ from the replicas in nothing
    # The application's own variables may be secrets, so they go in the environment and not on the command line.
    plans: list[tuple[dict[str, str], list[str]]] = [({}, _FOR_EVERY_WORKER), (CPU_MODEL_VARIABLES, _FOR_CPU_MODELS)]
    with contextlib.ExitStack() as listeners, (home / "fork-servers.log").open("wb") as log:
        templates: list[server.Template] = []
        for variables, modules in plans:
            path = start_worker.socket_path(env_vars | variables)
            listener = listeners.enter_context(socket.create_server(path, family=socket.AF_UNIX))
            templates.append({"descriptor": listener.fileno(), "env_vars": variables, "modules": modules})
        process = subprocess.Popen(
            [sys.executable, "-P", server.__file__, json.dumps(templates)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[template["descriptor"] for template in templates],
            env=os.environ | env_vars,
            process_group=0,  # Ctrl-C is for the launcher, which drains first
        )
    with process:
        try:
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # one that is still importing would not see its input close
