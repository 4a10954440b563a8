"""Every use of a name that Ray does not promise to keep. tests/deployments/test_ray_internals.py checks each one."""

import asyncio
import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray._private import parameter
from ray.serve import context as serve_context
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica
from ray.serve.schema import ServeDeploySchema
from starlette.types import ASGIApp

HEAD_NODE = {"node:__internal_head__": 0.001}  # the resources that put an actor or a task there
SETUP_WORKER_SCRIPT = str(Path(ray.__file__).parent / "_private/workers/setup_worker.py")  # applies a `runtime_env`


def current_request_id() -> str:
    """Returns the id of the request that this replica is serving. Ray carries it from one deployment to the next."""
    return str(serve_context._get_serve_request_context().request_id)


def is_serve_running() -> bool:
    return serve_context._get_global_client(raise_if_no_controller_running=False) is not None


def has_replicas(deployment_name: str) -> bool:
    """Returns whether any application has a replica of such a deployment. `serve.status` shows none during a build."""
    actors = ray.util.list_named_actors(all_namespaces=True)
    replicas = (ReplicaID.from_full_id_str(each["name"]) for each in actors if ReplicaID.is_full_id_str(each["name"]))
    return any(replica.deployment_id.name == deployment_name for replica in replicas)


def sibling_handle(deployment_name: str) -> Any:
    """Returns a handle to a deployment of the calling replica's application. The deployment need not exist yet."""
    return serve.get_deployment_handle(deployment_name, serve.get_replica_context().app_name, _check_exists=False)


def with_version(deployment: Any, version: str) -> Any:
    """Returns the deployment, whose replicas a new config now restarts only if `version` or their resources change.

    Ray would give every deployment one version, a hash of the application's whole `args`.
    """

    class Versioned(type(deployment._deployment_config)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, version if name == "version" else value)

    deployment._deployment_config.__class__ = Versioned
    return deployment


async def broadcast(handle: Any, method_name: str) -> list[Any]:
    """Calls a method on every replica, and returns for each a coroutine that gives its result.

    The public `results_async` gives up on every replica when one is slow.
    """
    return [result.get_async() for result in await handle.broadcast(method_name)._fetch_replica_results_async()]


async def close_connection(replica: RunningReplica) -> None:
    """Closes this process's gRPC channel to a replica, which fails the calls that wait on it."""
    if replica._channel is not None:
        await replica._channel.close()


@contextlib.contextmanager
def local_node_settings(setup_worker_script: str) -> Iterator[None]:
    """Has `ray.init` start its workers through another script, and no autoscaler, which has no nodes to add."""
    original = parameter.RayParams
    parameter.RayParams = partial(original, setup_worker_path=setup_worker_script, no_monitor=True)  # type: ignore[misc,assignment]
    try:
        yield
    finally:
        parameter.RayParams = original  # type: ignore[misc]


def serve_run(config_path: str) -> None:
    """Does what `serve run --non-blocking` does, in this process."""
    from ray.serve.scripts import cli

    cli.main(["run", "--non-blocking", config_path], standalone_mode=False)


def serve_deploy(document: dict[str, Any]) -> None:
    """Does what `serve deploy` does, on a cluster that has no dashboard to send it to."""
    client: Any = serve_context._get_global_client()
    client.deploy_apps(ServeDeploySchema.model_validate(document))


class BuildsOwnApp:
    """For an ingress class whose ASGI app is made by its constructor, as `_app`."""

    _app: ASGIApp

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app


class RouterBase(RequestRouter):
    """Ray's request router, corrected for several calls that belong to one client request."""

    @property
    def event_loop(self) -> asyncio.AbstractEventLoop:
        return self._event_loop

    async def route(self, pending_request: PendingRequest, is_retry: bool) -> RunningReplica:
        """Gives a request to Ray's own queue, which is first come, first served. A subclass may hold it back first.

        Until this returns, the autoscaler counts the request as queued. Then `on_request_completed` is sure to follow.
        """
        return await super()._choose_replica_for_request(pending_request, is_retry=is_retry)

    async def _choose_replica_for_request(
        self, pending_request: PendingRequest, *, is_retry: bool = False
    ) -> RunningReplica:
        return await self.route(pending_request, is_retry)

    def _get_pending_request_matching_internal_request_id(self, request_metadata: Any = None) -> PendingRequest | None:
        """Ray looks by an id that all of a reply's choices share, and would spin for ever on those that it misses."""
        waiting = (each for each in self._pending_requests_to_fulfill if not each.future.done())
        return next((each for each in waiting if each.metadata is request_metadata), None)
