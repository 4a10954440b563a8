"""A fork server's process. Its argument is a JSON list of `Template`s. It ends when its standard input closes."""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
from typing import Any, TypedDict


class Template(TypedDict):
    """What one fork server prepares, on top of the templates before it."""

    descriptor: int  # of its listening socket
    env_vars: dict[str, str]
    modules: list[str]


def _prepare(templates: list[Template]) -> socket.socket:
    """Leaves a process for each template, and returns in each the socket that it is to serve."""
    listeners = [socket.socket(fileno=template["descriptor"]) for template in templates]
    gc.disable()  # imports make little garbage
    for template in templates:
        listener = listeners.pop(0)
        os.environ.update(template["env_vars"])
        for module in template["modules"]:
            importlib.import_module(module)
        gc.freeze()  # or each worker's collector would write to the shared pages, and so copy them
        if not listeners or os.fork():
            break
        listener.close()
    for other in listeners:
        other.close()
    gc.enable()
    return listener


def _await_fork(listener: socket.socket) -> dict[str, Any]:
    """Forks for each request. It returns only in the child, with that request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no worker stays a zombie, which Ray would take for alive
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                with connection.makefile("rb") as lines:
                    request: dict[str, Any] = json.loads(lines.readline())
                connection.sendall(b"1")
                return request
    os._exit(0)


def _become_worker(argv: list[str], environment: dict[str, str]) -> None:
    os.setpgid(0, 0)  # when a worker ends, the raylet kills its group
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    os.environ.update(environment)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    _become_worker(**_await_fork(_prepare(json.loads(sys.argv[1]))))
