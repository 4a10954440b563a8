"""The application: `import_path: graphs.server:build`."""

from typing import Any

import ray
from ray import serve
from ray.serve import Application

from deployments.ingress import Ingress
from deployments.model import Model
from deployments.postprocess import Postprocess
from deployments.preprocess import Preprocess
from deployments.registry import Registry
from endstop.config import ModelConfig, ServerConfig, parse_config
from graphs.placement import Placement, place_models

_HEAD_NODE = {"node:__internal_head__": 0.001}
_MAX_ONGOING_REQUESTS = 8192  # Ray's default of 5 would starve the batch; the engine keeps its own queue
_MESSAGE_BYTES_PER_BODY_BYTE = 4


def build(args: dict[str, Any]) -> Application:
    config = parse_config(args)
    cluster_gpus = ray.cluster_resources().get("GPU", 0) if ray.is_initialized() else 0
    placements = place_models(config.models, cluster_gpus)
    num_on_cpus = sum(placement.max_replicas for placement in placements.values() if not placement.gpus)

    registry = _deployment(Registry, "registry", config, {"resources": _HEAD_NODE}).bind(config)
    models = {
        model.name: _model_deployment(model, config, placements[model.name]).bind(
            model, registry, placements[model.name].gpus, max(1, num_on_cpus)
        )
        for model in config.models
    }
    stages = {
        "preprocess": _deployment(Preprocess, "preprocess", config).bind(config, registry, models),
        "postprocess": _deployment(Postprocess, "postprocess", config).bind(config, registry, models),
        **{model.deployment_name: models[model.name] for model in config.models},
        "registry": registry,
    }
    application: Application = _deployment(Ingress, "ingress", config).bind(config, stages)
    return application


def _model_deployment(model: ModelConfig, config: ServerConfig, placement: Placement) -> Any:
    scaling: dict[str, Any] = {"num_replicas": placement.min_replicas}
    if placement.min_replicas < placement.max_replicas:
        scaling = {
            "autoscaling_config": {
                "min_replicas": placement.min_replicas,
                "max_replicas": placement.max_replicas,
                "target_ongoing_requests": model.engine_args.max_num_seqs,
            }
        }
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
    return serve.deployment(
        cls,
        name=name,
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": environment}, **(actor or {})},
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.2,
        max_constructor_retry_count=1,
        logging_config={"enable_access_log": False},
        **options,
    )
