"""Builds the Ray Serve application. A Serve config names it as `import_path: graphs.server:build`."""

from typing import Any

import ray
from ray import serve
from ray.serve import Application
from ray.serve.exceptions import RayServeException

from deployments.ingress import Ingress, IngressSettings
from deployments.model import MachineShare, Model, Prefill
from deployments.postprocess import Postprocess
from deployments.preflight import check_on_head
from deployments.preprocess import Preprocess, PreprocessSettings
from deployments.ray_internals import HEAD_NODE, has_replicas, with_version
from deployments.registry import Registry
from endstop.config.fields import digest
from endstop.config.model import ModelConfig, PrefillPoolConfig
from endstop.config.server import (
    MAX_OPEN_REQUESTS,
    REGISTRY_KEYS,
    IngressConfig,
    ServerConfig,
    parse_config,
)
from endstop.protocol.errors import ConfigError
from endstop.registry.recipe import code_fingerprint
from endstop.stages.engine_loader import engine_version
from endstop.stages.preprocess import needs_torch
from graphs.autoscaling import LoadPolicy, scaling_options
from graphs.environment import CPU_MODEL_VARIABLES, REPLICA_VARIABLES
from graphs.placement import Placement, fit_together, place_models
from graphs.routing import Router

# Ray's default of 5 would starve the batch. Ingress bounds the queues, and /health and /stats must always get through.
_MAX_ONGOING_REQUESTS = 2 * MAX_OPEN_REQUESTS
_TARGET_REQUESTS = {"ingress": 256, "preprocess": 4, "postprocess": 256}  # about what one core keeps up with
_SURGE_PERCENT = 20  # of a deployment's replicas, rounded up, start before the ones that they replace stop


class RefusedConfigError(ConfigError, RayServeException):
    """Ray reports its own kind of error in one line. For any other, it builds again three times."""


def build(args: dict[str, Any]) -> Application:
    """Validates `args`, and returns the application: ingress, preprocess, postprocess, registry and the models.

    Ray calls this again for each new config. Each deployment has a version of its own, and restarts only if that
    changes. The stages take the rest as their `user_config`, while they run.
    """
    try:
        config = parse_config(args)
        if ray.is_initialized() and has_replicas("ingress"):
            check_on_head(config)
        return _application(config)
    except ConfigError as error:
        raise RefusedConfigError(error) from None


def _application(config: ServerConfig) -> Application:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]] if ray.is_initialized() else []
    cluster_gpus = sum(node.get("GPU", 0) for node in nodes)
    free_gpus = ray.available_resources().get("GPU", 0) if cluster_gpus else 0
    placements = place_models(config.pools, cluster_gpus, nodes)
    num_on_cpus = sum(placement.max_replicas for placement in placements.values() if not placement.gpus)

    registry_version = digest(config.model_dump(include=REGISTRY_KEYS))
    registry = _deployment(Registry, "registry", registry_version, config, {"resources": HEAD_NODE}).bind(config)
    handles, versions = {"registry": registry}, {}
    for model in config.pools:
        placement = placements[model.pool_name]
        share = MachineShare(placement.gpus, placement.spans_nodes, max(1, num_on_cpus))
        version = digest(engine_version(model, config, bool(share.gpus)), share.gpus, share.spans_nodes)
        can_surge = placement.gpus <= free_gpus and fit_together([*placements.values(), placement.one], cluster_gpus)
        deployment = _model_deployment(model, version, config, placement, can_surge or not placement.gpus)
        handles[model.deployment_name] = deployment.bind(model, version, config, registry, share)
        if not isinstance(model, PrefillPoolConfig):
            versions[model.name] = version

    has_torch = not ray.is_initialized() or needs_torch(config.models)  # with no cluster, nothing is fetched
    preprocess = PreprocessSettings(args=_given(config, {"models", "images"}), versions=versions, needs_torch=has_torch)
    handles["preprocess"] = _stage(Preprocess, preprocess, config, version=str(has_torch)).bind(preprocess, registry)
    checkpoints = {model.name: (model.id, model.revision, model.trust_remote_code) for model in config.models}
    handles["postprocess"] = _stage(Postprocess, checkpoints, config).bind(checkpoints, registry)
    ingress = IngressSettings(
        args=_given(config, set(IngressConfig.model_fields)),
        min_replicas={model.name: model.autoscaling.min_replicas for model in config.models},
        prefill_pools=[pool.deployment_name for pool in config.pools if isinstance(pool, PrefillPoolConfig)],
    )
    # Ingress holds all that a resume needs, so it must outlive any worker node.
    application: Application = _stage(Ingress, ingress, config, {"resources": HEAD_NODE}).bind(ingress, handles)
    return application


def _given(config: ServerConfig, keys: set[str]) -> dict[str, Any]:
    return config.model_dump(mode="json", include=keys, exclude_unset=True)


def _stage(
    cls: Any, settings: Any, config: ServerConfig, actor: dict[str, Any] | None = None, version: str = ""
) -> Any:
    scaling = getattr(config.autoscaling, cls.role)
    max_replicas = scaling.min_replicas if scaling.max_replicas == "auto" else scaling.max_replicas
    target = scaling.target_requests or _TARGET_REQUESTS[cls.role]
    options = scaling_options(scaling, max_replicas, target_ongoing_requests=target)
    return _deployment(
        cls, cls.role, version, config, actor, user_config=settings, max_surge_percent=_SURGE_PERCENT, **options
    )


def _model_deployment(
    model: ModelConfig, version: str, config: ServerConfig, placement: Placement, can_surge: bool
) -> Any:
    """With no GPU to spare, a replica must stop before the one that replaces it can start."""
    targets = {"target_load": model.autoscaling.target_load, "max_num_seqs": model.engine_args.max_num_seqs}
    policy = {"policy_function": LoadPolicy, "policy_kwargs": targets}
    options = scaling_options(model.autoscaling, placement.max_replicas, policy=policy)
    options["max_surge_percent"] = _SURGE_PERCENT if can_surge else 0
    if placement.min_replicas == 0:
        # Its first replica starts after the deployment is up, and one failure would make Ray give up on it for good.
        options["max_constructor_retry_count"] = 20
    actor: dict[str, Any] = {"num_gpus": 0 if placement.spans_nodes else placement.gpus}
    if not placement.gpus:
        actor["runtime_env"] = _runtime_env(REPLICA_VARIABLES | CPU_MODEL_VARIABLES)
    if placement.accelerator_type:
        actor["accelerator_type"] = placement.accelerator_type
    if placement.bundles:
        strategy = "PACK" if placement.spans_nodes else "STRICT_PACK"
        options |= {"placement_group_bundles": placement.bundles, "placement_group_strategy": strategy}
    cls = Prefill if isinstance(model, PrefillPoolConfig) else Model
    return _deployment(cls, model.deployment_name, version, config, actor, **options)


def _deployment(
    cls: Any, name: str, version: str, config: ServerConfig, actor: dict[str, Any] | None = None, **options: Any
) -> Any:
    options.setdefault("max_constructor_retry_count", 1)
    if cls is not Ingress:  # HAProxy or Ray's proxy chooses among the ingress replicas
        options["request_router_config"] = {
            "request_router_class": Router,
            "request_routing_stats_period_s": 2 if issubclass(cls, Model) else 3600,
            "max_backoff_s": 0.05,
        }
    deployment = serve.deployment(
        cls,
        name=name,
        ray_actor_options={"num_cpus": 0, "runtime_env": _runtime_env(REPLICA_VARIABLES), **(actor or {})},
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        health_check_period_s=1,
        health_check_timeout_s=10,
        graceful_shutdown_timeout_s=config.request_timeout_s,  # so scaling down cuts no stream
        graceful_shutdown_wait_loop_s=0.2,
        logging_config={"enable_access_log": False},
        **options,
    )
    return with_version(deployment, digest(code_fingerprint(), version))


def _runtime_env(variables: dict[str, str]) -> dict[str, Any]:
    """Returns the application's, with our variables. Ray passes it on only to a deployment that has none of its own."""
    given = dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {}
    return given | {"env_vars": variables | given.get("env_vars", {})}
