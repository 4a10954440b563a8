"""How many replicas each model gets, and what each asks of Ray."""

import math
from dataclasses import dataclass

from endstop.config import ModelConfig


@dataclass(frozen=True, slots=True)
class Placement:
    gpus: float  # for each replica
    min_replicas: int
    max_replicas: int


def place_models(models: list[ModelConfig], cluster_gpus: float) -> dict[str, Placement]:
    """Models share the cluster's GPUs evenly, down to fractions of one when there are too few to go round."""
    on_gpu = [
        model for model in models if model.device == "cuda" or model.gpus or (model.device == "auto" and cluster_gpus)
    ]
    num_at_start = sum(max(1, model.autoscaling.min_replicas) for model in on_gpu)
    default_gpus = 1.0
    if cluster_gpus and num_at_start > cluster_gpus:
        default_gpus = math.floor(100 / math.ceil(num_at_start / cluster_gpus)) / 100

    placements = {}
    for model in models:
        gpus = (model.gpus or default_gpus) if model in on_gpu else 0.0
        least, most = model.autoscaling.min_replicas, model.autoscaling.max_replicas
        if most == "auto":
            most = max(1, least, int(cluster_gpus * int(1 / gpus) / len(on_gpu)) if gpus else 1)
        placements[model.name] = Placement(gpus, least, most)
    return placements
