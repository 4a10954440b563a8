"""Decides how many replicas each model gets, and which GPU resources each asks of Ray."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from endstop.config.model import ModelConfig

ACCELERATOR_PREFIX = "accelerator_type:"  # of the resource by which Ray marks a node's GPUs
_ACCELERATOR_AMOUNT = 0.001  # a token amount of that resource, which only selects the node


@dataclass(frozen=True, slots=True)
class Placement:
    """One model's GPU needs and replica bounds."""

    gpus: float  # for each replica
    accelerator_type: str | None
    min_replicas: int
    max_replicas: int
    spans_nodes: bool = False

    @property
    def one(self) -> Self:
        """The placement of a single replica."""
        return replace(self, min_replicas=1, max_replicas=1)

    @property
    def bundles(self) -> list[dict[str, float]]:
        """The placement group bundles of a model that is split over GPUs, or none for any other model.

        On one node its workers are the replica's child processes, so one bundle has every GPU. Across nodes they are
        Ray actors, with a bundle each.
        """
        marker = {ACCELERATOR_PREFIX + self.accelerator_type: _ACCELERATOR_AMOUNT} if self.accelerator_type else {}
        if self.spans_nodes:
            return [{"GPU": 1, **marker} for _ in range(int(self.gpus))]
        return [{"GPU": self.gpus, **marker}] if self.gpus > 1 else []


def place_models(
    models: list[ModelConfig], cluster_gpus: float, nodes: Sequence[Mapping[str, float]] = ()
) -> dict[str, Placement]:
    """Returns each model's placement, by its `pool_name`. `nodes` has the resources of each node that is up.

    Models with no stated need share the GPUs that the others leave, down to fractions of one if those are too few.
    """
    on_gpu = [model for model in models if model.takes_gpu(cluster_gpus > 0)]
    stated = [_stated_gpus(model) for model in on_gpu for _ in range(_num_at_start(model))]
    share = _equal_share(_room_left(stated, cluster_gpus) or [], stated.count(0))

    placements = {}
    for model in models:
        gpus = (_stated_gpus(model) or share) if model in on_gpu else 0.0
        min_replicas, max_replicas = model.autoscaling.min_replicas, model.autoscaling.max_replicas
        if max_replicas == "auto":
            num_that_fit = _num_that_fit(gpus, cluster_gpus) // len(on_gpu) if gpus else 1
            max_replicas = max(1, min_replicas, num_that_fit)
        spans_nodes = gpus > 1 and _spans_nodes(model, nodes)
        placements[model.pool_name] = Placement(gpus, model.accelerator_type, min_replicas, max_replicas, spans_nodes)
    return placements


def fit_together(placements: Iterable[Placement], cluster_gpus: float) -> bool:
    """Returns whether the cluster's GPUs can hold every model's first replicas at once."""
    demands = [each.gpus for each in placements for _ in range(max(1, each.min_replicas))]
    return _room_left(demands, cluster_gpus) is not None


def _spans_nodes(model: ModelConfig, nodes: Sequence[Mapping[str, float]]) -> bool:
    """With `auto`, it does if the cluster has nodes with its kind of GPU, and none of them has enough."""
    if model.multi_node != "auto":
        return model.multi_node
    kind = model.accelerator_type and ACCELERATOR_PREFIX + model.accelerator_type
    most_gpus = max((node.get("GPU", 0) for node in nodes if not kind or kind in node), default=0)
    return 0 < most_gpus < model.num_workers


def _stated_gpus(model: ModelConfig) -> float:
    """Returns the GPUs for each replica that the model's config asks for, or 0 if it does not say."""
    return model.num_workers if model.num_workers > 1 else model.gpus or 0


def _num_at_start(model: ModelConfig) -> int:
    return max(1, model.autoscaling.min_replicas)


def _room_left(demands: list[float], cluster_gpus: float) -> list[float] | None:
    """Returns the fraction of each GPU that the demands leave free, or None if they do not fit.

    The largest are packed first, and a fractional demand must fit on one GPU.
    """
    room = [1.0] * int(cluster_gpus)
    for piece in sorted((min(1.0, gpus) for gpus in demands for _ in range(math.ceil(gpus))), reverse=True):
        if (index := next((index for index, left in enumerate(room) if left >= piece), None)) is None:
            return None
        room[index] = round(room[index] - piece, 4)
    return room


def _equal_share(room: list[float], num_replicas: int) -> float:
    """Returns the largest fraction of a GPU, in hundredths, that `num_replicas` can each have in the room left.

    If none fits it returns 1, so each replica asks for a whole GPU and waits for a new node.
    """
    fitting = (size for size in range(100, 0, -1) if sum(round(100 * left, 2) // size for left in room) >= num_replicas)
    return next(fitting, 100) / 100


def _num_that_fit(gpus: float, cluster_gpus: float) -> int:
    return int(cluster_gpus // gpus if gpus >= 1 else cluster_gpus * int(1 / gpus))
