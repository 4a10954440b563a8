"""The script that the raylet runs for each worker. It imports only the standard library, so that it starts at once."""

import argparse
import hashlib
import json
import os
import socket
import sys
from collections.abc import Mapping

FOLDER_VARIABLE = "ENDSTOP_FORK_SERVERS"  # the folder of their sockets
FALLBACK_VARIABLE = "ENDSTOP_RAY_SETUP_WORKER"  # Ray's own script


def socket_path(env_vars: Mapping[str, str]) -> str:
    """Returns where the fork server for a `runtime_env`'s variables would listen."""
    changes = sorted((name, value) for name, value in env_vars.items() if os.environ.get(name) != value)
    return f"{os.environ[FOLDER_VARIABLE]}/{hashlib.sha256(json.dumps(changes).encode()).hexdigest()[:12]}"


def _ask_for_fork() -> bool:
    """Returns whether a fork server has started the worker."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", type=json.loads, default={})
    parser.add_argument("--language")
    known, argv = parser.parse_known_args()
    context = {name: value for name, value in known.context.items() if value}
    env_vars = context.pop("env_vars", {})
    if context.pop("py_executable", sys.executable) != sys.executable or context or known.language != "PYTHON":
        return False
    request = {"argv": argv, "environment": os.environ | env_vars}
    with socket.socket(socket.AF_UNIX) as server:
        try:
            server.connect(socket_path(env_vars))
            server.sendall(json.dumps(request).encode() + b"\n")
            return bool(server.recv(1))
        except OSError:
            return False


if __name__ == "__main__" and not _ask_for_fork():
    os.execv(sys.executable, [sys.executable, os.environ[FALLBACK_VARIABLE], *sys.argv[1:]])
