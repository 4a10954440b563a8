from types import SimpleNamespace

import pytest

from endstop.config.model import ModelConfig
from endstop.engines.interface import KVStats
from endstop.stages.served_model import ServedModel
from graphs.autoscaling import LoadPolicy


@pytest.mark.parametrize(
    ("running", "waiting", "used", "queued", "wanted"),
    [(0, 0, 0, 0, 0), (4, 0, 10, 0, 1), (8, 8, 10, 0, 4), (8, 8, 10, 16, 8), (1, 0, 100, 0, 2), (1, 2, 100, 0, 6)],
)
def test_replicas_follow_waiting_requests_and_kv_pressure(running, waiting, used, queued, wanted):
    stats = SimpleNamespace(running=running, waiting=waiting, kv=KVStats(100, 0, 100 - used, used), page_size=16)
    model = ServedModel(ModelConfig(id="a"), SimpleNamespace(stats=lambda: stats, max_running=8))
    reports = {"load": {"a": model.demand()["load"]}, "requests": {"a": running + waiting}}
    context = SimpleNamespace(aggregated_metrics=reports, total_queued_requests=queued)
    assert LoadPolicy(target_load=0.5, max_num_seqs=8)(context)[0] == wanted
