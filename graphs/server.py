"""Builds the Ray Serve application. A Serve config names it as `import_path: graphs.server:build`."""

from typing import Any

import ray
from ray import serve
from ray.serve import Application

from deployments.ingress import Ingress
from deployments.model import Model
from deployments.postprocess import Postprocess
from deployments.preprocess import Preprocess
from deployments.ray_internals import HEAD_NODE_RESOURCE
from deployments.registry import Registry
from endstop.config import MAX_OPEN_REQUESTS, ModelConfig, ServerConfig, StageAutoscaling, parse_config
from graphs.autoscaling import LoadPolicy, scaling_options
from graphs.placement import Placement, place_models
from graphs.routing import Router

_HEAD_NODE = {HEAD_NODE_RESOURCE: 0.001}
# Ray's default of 5 would starve the batch. Ingress bounds the queues, and /health and /stats must always get through.
_MAX_ONGOING_REQUESTS = 2 * MAX_OPEN_REQUESTS
_TARGET_REQUESTS = {"ingress": 256, "preprocess": 4, "postprocess": 256}  # about what one core keeps up with
_MESSAGE_BYTES_PER_BODY_BYTE = 4


def build(args: dict[str, Any]) -> Application:
    """Validates `args`, and returns the application: ingress, preprocess, postprocess, registry and the models."""
    config = parse_config(args)
    cluster_gpus = ray.cluster_resources().get("GPU", 0) if ray.is_initialized() else 0
    placements = place_models(config.models, cluster_gpus)
    num_on_cpus = sum(placement.max_replicas for placement in placements.values() if not placement.gpus)

    registry = _deployment(Registry, "registry", config, {"resources": _HEAD_NODE}).bind(config)
    models = {
        model.name: _model_deployment(model, config, placements[model.name]).bind(
            model, config, registry, placements[model.name].gpus, max(1, num_on_cpus)
        )
        for model in config.models
    }
    stages = {
        "preprocess": _stage(Preprocess, config.autoscaling.preprocess, config).bind(config, registry, models),
        "postprocess": _stage(Postprocess, config.autoscaling.postprocess, config).bind(config, registry, models),
        **{model.deployment_name: models[model.name] for model in config.models},
        "registry": registry,
    }
    # Ingress holds all that a resume needs, so it must outlive any worker node.
    ingress = _stage(Ingress, config.autoscaling.ingress, config, {"resources": _HEAD_NODE})
    application: Application = ingress.bind(config, stages)
    return application


def _stage(cls: Any, scaling: StageAutoscaling, config: ServerConfig, actor: dict[str, Any] | None = None) -> Any:
    max_replicas = scaling.min_replicas if scaling.max_replicas == "auto" else scaling.max_replicas
    target = scaling.target_requests or _TARGET_REQUESTS[cls.role]
    return _deployment(
        cls, cls.role, config, actor, **scaling_options(scaling, max_replicas, target_ongoing_requests=target)
    )


def _model_deployment(model: ModelConfig, config: ServerConfig, placement: Placement) -> Any:
    targets = {"target_load": model.autoscaling.target_load, "max_num_seqs": model.engine_args.max_num_seqs}
    policy = {"policy_function": LoadPolicy, "policy_kwargs": targets}
    scaling = scaling_options(model.autoscaling, placement.max_replicas, policy=policy)
    if placement.min_replicas == 0:
        # Its first replica starts after the deployment is up, and one failure would make Ray give up on it for good.
        scaling["max_constructor_retry_count"] = 20
    actor: dict[str, Any] = {"num_gpus": placement.gpus}
    if placement.accelerator_type:
        actor["accelerator_type"] = placement.accelerator_type
    if placement.bundles:
        scaling |= {"placement_group_bundles": placement.bundles, "placement_group_strategy": "STRICT_PACK"}
    return _deployment(Model, model.deployment_name, config, actor, **scaling)


def _deployment(cls: Any, name: str, config: ServerConfig, actor: dict[str, Any] | None = None, **options: Any) -> Any:
    environment = {
        # OpenMP reads this as torch loads. Its threads would otherwise spin on the cores that the other stages need.
        "OMP_WAIT_POLICY": "PASSIVE",
        # Ray's limit is 4 MiB, and any body that ingress accepts must get through, with its images decoded.
        "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(
            min(
                2**31 - 1,
                (32 << 20) + _MESSAGE_BYTES_PER_BODY_BYTE * config.max_body_bytes + 3 * config.images.max_pixels,
            )
        ),
    }
    options.setdefault("max_constructor_retry_count", 1)
    if cls is not Ingress:  # HAProxy or Ray's proxy chooses among the ingress replicas
        options["request_router_config"] = {
            "request_router_class": Router,
            "request_routing_stats_period_s": 2 if cls is Model else 3600,
            "max_backoff_s": 0.05,
        }
    return serve.deployment(
        cls,
        name=name,
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": environment}, **(actor or {})},
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        health_check_period_s=1,
        health_check_timeout_s=10,
        graceful_shutdown_timeout_s=config.request_timeout_s,  # so scaling down cuts no stream
        graceful_shutdown_wait_loop_s=0.2,
        logging_config={"enable_access_log": False},
        **options,
    )
