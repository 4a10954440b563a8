"""How many replicas each model gets, and what each asks of Ray."""

import math
from collections.abc import Iterable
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
    on_gpu = [model for model in models if model.takes_gpu(cluster_gpus > 0)]
    stated = [_stated_gpus(model) for model in on_gpu for _ in range(_num_at_start(model))]
    share = _equal_share(_room_left(stated, cluster_gpus) or [], stated.count(0))

    placements = {}
    for model in models:
        gpus = (_stated_gpus(model) or share) if model in on_gpu else 0.0
        least, most = model.autoscaling.min_replicas, model.autoscaling.max_replicas
        if most == "auto":
            most = max(1, least, _num_that_fit(gpus, cluster_gpus) // len(on_gpu) if gpus else 1)
        placements[model.name] = Placement(gpus, model.accelerator_type, least, most)
    return placements


def fit_together(placements: Iterable[Placement], cluster_gpus: float) -> bool:
    """Whether every model can have its first replicas at once."""
    demands = [each.gpus for each in placements for _ in range(max(1, each.min_replicas))]
    return _room_left(demands, cluster_gpus) is not None


def _stated_gpus(model: ModelConfig) -> float:
    return model.num_workers if model.num_workers > 1 else model.gpus or 0


def _num_at_start(model: ModelConfig) -> int:
    return max(1, model.autoscaling.min_replicas)


def _room_left(demands: list[float], cluster_gpus: float) -> list[float] | None:
    """On each GPU, with the largest demands packed first; None if they do not fit. A fraction lies on one GPU."""
    room = [1.0] * int(cluster_gpus)
    for piece in sorted((min(1.0, gpus) for gpus in demands for _ in range(math.ceil(gpus))), reverse=True):
        if (index := next((index for index, left in enumerate(room) if left >= piece), None)) is None:
            return None
        room[index] = round(room[index] - piece, 4)
    return room


def _equal_share(room: list[float], num_replicas: int) -> float:
    """The largest that fits. If none does, each replica asks for a whole GPU, and waits for a new node."""
    fitting = (size for size in range(100, 0, -1) if sum(round(100 * left, 2) // size for left in room) >= num_replicas)
    return next(fitting, 100) / 100


def _num_that_fit(gpus: float, cluster_gpus: float) -> int:
    return int(cluster_gpus // gpus if gpus >= 1 else cluster_gpus * int(1 / gpus))
