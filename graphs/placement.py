"""How many replicas each model gets, and what each asks of Ray."""

import math
from dataclasses import dataclass

from endstop.config import ModelConfig

ACCELERATOR_PREFIX = "accelerator_type:"  # of the resource by which Ray marks a node's GPUs
_MARKER_SHARE = 0.001


@dataclass(frozen=True, slots=True)
class Placement:
    gpus: float  # for each replica
    accelerator_type: str | None
    min_replicas: int
    max_replicas: int

    @property
    def bundles(self) -> list[dict[str, float]]:
        """A split model's placement group. Its workers are the replica's children, so one bundle has every GPU."""
        marker = {ACCELERATOR_PREFIX + self.accelerator_type: _MARKER_SHARE} if self.accelerator_type else {}
        return [{"GPU": self.gpus, **marker}] if self.gpus > 1 else []


def place_models(models: list[ModelConfig], cluster_gpus: float) -> dict[str, Placement]:
    """Models that state no need share the GPUs that the others leave, down to fractions of one if those are too few."""
    on_gpu = [model for model in models if model.needs_gpu or (model.device == "auto" and cluster_gpus)]
    spare = cluster_gpus - sum(_stated_gpus(model) * _num_at_start(model) for model in on_gpu)
    share = _equal_share(spare, sum(_num_at_start(model) for model in on_gpu if not _stated_gpus(model)))

    placements = {}
    for model in models:
        gpus = (_stated_gpus(model) or share) if model in on_gpu else 0.0
        least, most = model.autoscaling.min_replicas, model.autoscaling.max_replicas
        if most == "auto":
            most = max(1, least, _num_that_fit(gpus, cluster_gpus) // len(on_gpu) if gpus else 1)
        placements[model.name] = Placement(gpus, model.accelerator_type, least, most)
    return placements


def _stated_gpus(model: ModelConfig) -> float:
    return model.num_workers if model.num_workers > 1 else model.gpus or 0


def _num_at_start(model: ModelConfig) -> int:
    return max(1, model.autoscaling.min_replicas)


def _equal_share(gpus: float, num_replicas: int) -> float:
    """A replica cannot straddle two GPUs. With none spare, each asks for a whole one, and waits for a new node."""
    if gpus <= 0 or num_replicas <= gpus:
        return 1.0
    each_gpu, num_gpus = (1.0, int(gpus)) if gpus >= 1 else (round(gpus, 2), 1)
    return max(1, math.floor(100 * each_gpu / math.ceil(num_replicas / num_gpus))) / 100


def _num_that_fit(gpus: float, cluster_gpus: float) -> int:
    return int(cluster_gpus // gpus if gpus >= 1 else cluster_gpus * int(1 / gpus))
