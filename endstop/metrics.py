"""Every Prometheus metric. Each process keeps its own counts, and /metrics labels them by replica."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

Report = Mapping[str, Any]  # a replica's entry in /stats

_REGISTRY = CollectorRegistry()
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(name, meaning, labels, "endstop", registry=_REGISTRY)


def _histogram(name: str, meaning: str, *labels: str) -> Histogram:
    return Histogram(name, meaning, labels, "endstop", registry=_REGISTRY, buckets=_SECONDS)


REQUESTS = _counter("requests", "Requests that have ended.", "route", "status")
REFUSALS = _counter("refusals", "Errors sent, as a status or as an event.", "code")
RESUMES = _counter("resumes", "Times that a request was sent again because its replica was lost.", "stage")
EARLY_CLOSES = _counter("early_closes", "Guided choices that were closed to fit their budget.", "model")
MASK_FALLBACKS = _counter("mask_fallbacks", "Guided choices whose masks llguidance could not give in full.", "model")
CHOICES = _counter("choices", "Choices that have finished.", "model", "finish_reason")
ADAPTER_LOADS = _counter("adapter_loads", "Times that a LoRA adapter was read from its files.")
PREFILLS = _counter("prefills", "Long prompts, by what the prefill pool did with them.", "outcome")
TENANT_TOKENS = _counter("tenant_tokens", "Tokens of prompts, and of output.", "tenant", "model", "kind")
OPEN = Gauge(
    "open_requests", "Requests between their first byte and their last.", ("method",), "endstop", registry=_REGISTRY
)
QUEUED = Gauge("queued_choices", "Choices with no token yet.", ("model",), "endstop", registry=_REGISTRY)
REQUEST_TIME = _histogram("request_seconds", "From a request's first byte to its last.", "route")
FIRST_TOKEN_TIME = _histogram("time_to_first_token_seconds", "From a request's first byte, for each choice.", "model")
TOKEN_TIME = _histogram("time_per_token_seconds", "A choice's mean, after its first token.", "model")
STAGE_TIME = _histogram("stage_seconds", "What a request or a choice spent in one stage.", "stage")

# The metrics that are read from a replica's /stats entry, as (field, type, metric name, help text).
_FROM_REPORTS: list[tuple[str, type[GaugeMetricFamily | CounterMetricFamily], str, str]] = [
    ("uptime_s", GaugeMetricFamily, "replica_uptime_seconds", "Since the replica started."),
    ("running", GaugeMetricFamily, "running", "Sequences or inputs in the engine's batch."),
    ("waiting", GaugeMetricFamily, "waiting", "Sequences or inputs in the engine's queue."),
    ("load", GaugeMetricFamily, "load", "The demand on the batch or on the KV pool, whichever is greater. 1 is full."),
    ("preemptions", CounterMetricFamily, "preemptions", "Times that a sequence gave up its pages."),
    ("prompt_tokens", CounterMetricFamily, "prompt_tokens", "Tokens of the prompts and inputs taken."),
    (
        "cached_tokens",
        CounterMetricFamily,
        "prefix_hit_tokens",
        "Prompt tokens that were in the prefix cache or store.",
    ),
    ("generated_tokens", CounterMetricFamily, "generated_tokens", "Tokens generated."),
]


def collect() -> list[Metric]:
    """Returns this process's metrics."""
    return list(_REGISTRY.collect())


def tokens_by_tenant() -> dict[str, dict[str, int]]:
    """Returns each tenant's totals in this process, for /stats."""
    totals: dict[str, dict[str, int]] = {}
    for name, labels, value, *_ in (sample for family in TENANT_TOKENS.collect() for sample in family.samples):
        if name == "endstop_tenant_tokens_total":
            counts = totals.setdefault(labels["tenant"], {"prompt_tokens": 0, "output_tokens": 0})
            counts[f"{labels['kind']}_tokens"] += int(value)
    return totals


def count_resumes() -> int:
    """Returns this process's total, for /stats."""
    samples = (sample for family in RESUMES.collect() for sample in family.samples)
    return int(sum(sample.value for sample in samples if sample.name == "endstop_resumes_total"))


def exposition(replicas: Iterable[tuple[Report, list[Metric]]]) -> bytes:
    """Returns Prometheus's text format, given each replica's report and what it collected."""
    merged: dict[str, Metric] = {}
    for report, collected in replicas:
        replica_labels = {name: report[name] for name in ("role", "replica", "model") if name in report}
        for family in (*collected, *_metrics_from_report(report)):
            samples = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type)).samples
            samples += (
                sample._replace(labels=replica_labels | sample.labels)
                for sample in family.samples
                if not sample.name.endswith("_created")
            )
    return generate_latest(_StaticCollector(merged.values()))


class _StaticCollector:
    """Wraps metrics that are already collected in the interface that `generate_latest` reads."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def _metrics_from_report(report: Report) -> Iterator[Metric]:
    for field, kind, name, meaning in _FROM_REPORTS:
        if field in report:
            yield kind(f"endstop_{name}", meaning, report[field])
    if "kv" in report:
        pages = GaugeMetricFamily("endstop_kv_pages", "The KV pool.", labels=["state"])
        for state in ("free", "cached", "used"):
            pages.add_metric([state], report["kv"][state])
        yield pages
    if report.get("kv_store"):
        stored = CounterMetricFamily("endstop_kv_store_pages", "Files of the KV store.", labels=["outcome"])
        for outcome, count in report["kv_store"].items():
            stored.add_metric([outcome], count)
        yield stored
    if "counts" in report:
        for outcome in ("builds", "hits", "disk_hits"):
            entries = CounterMetricFamily(f"endstop_registry_{outcome}", "Since the registry started.", labels=["kind"])
            for entry_kind, counts in report["counts"].items():
                entries.add_metric([entry_kind], counts[outcome])
            yield entries
