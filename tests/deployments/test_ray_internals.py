"""Fails when Ray drops a name that deployments/ray_internals.py relies on, or when another file starts to use one."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import ray
from ray import serve
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private import parameter
from ray.serve import context, scripts
from ray.serve._private import application_state, replica, router
from ray.serve._private.replica_result import ReplicaResult
from ray.serve.handle import DeploymentBroadcastResponse
from ray.serve.request_router import RequestRouter, RunningReplica

from deployments import ray_internals

ROOT = Path(__file__).parents[2]
OVERRIDDEN = "_get_pending_request_matching_internal_request_id"


def sets(cls, name):
    return re.search(rf"self\.{name}\b[^=\n]*= ", inspect.getsource(cls))


STILL_THERE = {
    "_get_serve_request_context": lambda: hasattr(context._get_serve_request_context(), "request_id"),
    "_get_global_client": lambda: (
        "raise_if_no_controller_running" in str(inspect.signature(context._get_global_client))
    ),
    "_check_exists": lambda: "_check_exists" in inspect.signature(serve.get_deployment_handle).parameters,
    "_fetch_replica_results_async": lambda: (
        DeploymentBroadcastResponse._fetch_replica_results_async and ReplicaResult.get_async
    ),
    "_channel": lambda: sets(RunningReplica, "_channel"),
    "_event_loop": lambda: "_event_loop" in dir(RequestRouter) or sets(RequestRouter, "_event_loop"),
    "_pending_requests_to_fulfill": lambda: sets(RequestRouter, "_pending_requests_to_fulfill"),
    OVERRIDDEN: lambda: OVERRIDDEN in vars(RequestRouter) and f"self.{OVERRIDDEN}(" in inspect.getsource(RequestRouter),
    "_choose_replica_for_request": lambda: "._choose_replica_for_request(" in inspect.getsource(router.AsyncioRouter),
    "__serve_build_asgi_app__": lambda: replica.SERVE_BUILD_ASGI_APP_METHOD == "__serve_build_asgi_app__",
    "head node": lambda: list(ray_internals.HEAD_NODE) == [HEAD_NODE_RESOURCE_NAME],
    "_deployment_config": lambda: "._deployment_config," in inspect.getsource(application_state),
    "_private": lambda: (
        {"setup_worker_path", "no_monitor"} <= inspect.signature(parameter.RayParams).parameters.keys()
        and "parameter.RayParams(" in inspect.getsource(ray.init)
        and Path(ray_internals.SETUP_WORKER_SCRIPT).exists()
    ),
    "serve run": lambda: any("--non-blocking" in each.secondary_opts for each in scripts.cli.commands["run"].params),
}


def private_names(path):
    """The names with a leading underscore that a file uses or overrides, less those that it assigns itself."""
    used, own = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case (
                ast.Attribute(attr=name, ctx=ast.Store()) | ast.Name(id=name, ctx=ast.Store()) | ast.ClassDef(name=name)
            ):
                own.add(name)
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)) | ast.alias(name=name):
                used.update(name.split("."))
            case ast.ImportFrom(module=module):
                used.update(module.split("."))
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                is_rays = name.startswith("__serve") or name in vars(RequestRouter)
                (used if is_rays else own).add(name)
    return {name for name in used - own if re.fullmatch(r"_[a-z]\w+|__serve\w+", name)} - {"_exit"}  # os._exit


@pytest.mark.parametrize("name", STILL_THERE)
def test_ray_still_has_it(name):
    assert STILL_THERE[name]()


def test_every_private_name_is_in_that_file_and_checked_here():
    files = [path for folder in ("deployments", "graphs", "endstop_cli") for path in (ROOT / folder).rglob("*.py")]
    found = {path.name: names for path in files if (names := private_names(path))}
    assert found == {"ray_internals.py": {name for name in STILL_THERE if name.startswith("_")}}
