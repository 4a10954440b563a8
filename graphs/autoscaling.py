"""Decides how many replicas a deployment should have."""

from typing import Any

from ray.serve.config import AutoscalingContext

from endstop.config.fields import Scaling

_SAMPLE_PERIOD_S = 1.0
_LOOK_BACK_S = 5.0


def scaling_options(scaling: Scaling, max_replicas: int, **load_options: Any) -> dict[str, Any]:
    """Returns the deployment options for a fixed or an autoscaled number of replicas.

    `load_options` is the part of Ray's autoscaling config that says how load is measured.
    """
    if scaling.min_replicas == max_replicas:
        return {"num_replicas": max_replicas}
    return {
        "autoscaling_config": {
            "min_replicas": scaling.min_replicas,
            "max_replicas": max_replicas,
            "upscale_delay_s": scaling.upscale_delay_s,
            "downscale_delay_s": scaling.downscale_delay_s,
            "metrics_interval_s": _SAMPLE_PERIOD_S,
            "look_back_period_s": _LOOK_BACK_S,
            **load_options,
        }
    }


class LoadPolicy:
    """An autoscaling policy that asks for enough model replicas to bring each one's load to the target.

    Ray applies the bounds and the delays. Ray's own measure, the count of requests, is not used: it ignores their size,
    and includes every call for /stats or /metrics.
    """

    def __init__(self, target_load: float, max_num_seqs: int) -> None:
        self._target_load = target_load
        self._min_load_per_request = 1 / max_num_seqs

    def __call__(self, context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
        reports = context.aggregated_metrics or {}
        loads, requests = (reports.get(name, {}) for name in ("load", "requests"))
        if not loads:  # the replicas have yet to start, or to report
            return context.target_num_replicas, {}
        load, num_requests = sum(loads.values()), sum(requests.values())
        load_per_request = load / num_requests if load and num_requests else self._min_load_per_request
        return (load + load_per_request * context.total_queued_requests) / self._target_load, {}
