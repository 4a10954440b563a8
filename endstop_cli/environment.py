"""The environment for a Ray cluster that lives on one machine and contacts no other."""

import itertools
import os
import random
import site
import socket
from pathlib import Path

from endstop.protocol.errors import ConfigError

# Above Ray's workers, and below Serve's replicas and the ports that the system gives to whoever asks for any.
_UNASSIGNED_PORTS = range(20000, 30000)
_PORTS = [
    "RAY_SERVE_HAPROXY_METRICS_PORT",
    "RAY_SERVE_HAPROXY_STATS_PORT",
    "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT",
    "RAY_SERVE_FALLBACK_PROXY_GRPC_PORT",
]
_HAPROXY_FILES = {
    "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": "haproxy.cfg",
    "RAY_SERVE_HAPROXY_SOCKET_PATH": "admin.sock",
    "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": "exporter.sock",
    "RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH": "metrics.sock",
    "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": "",
    "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": "server-state",
}
# Ray's housekeeping is paced for a cluster with a dashboard. Here it would only take cores from the model.
_HOUSEKEEPING = {
    "RAY_num_workers_soft_limit": "0",  # no idle workers
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_timeline": "0",
    "RAY_event_stats": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_report_worker_backlog_interval_ms": "10000",
    "RAY_ray_events_report_interval_ms": "10000",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",  # each process's CPU and memory
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # below it, the log folder is listed ten times a second
    "LOG_NAME_UPDATE_INTERVAL_S": "1",
}


def quiet_environment(home: Path) -> dict[str, str]:
    """Returns the variables to set before Ray is imported. `home` is an empty folder that outlives the cluster."""
    # At each start Ray asks the cloud metadata addresses where it runs, usage stats or no, unless this file exists.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    user_cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    defaults = {
        # HOME is replaced below, so these keep the caches and user packages of the real one within reach.
        "XDG_CACHE_HOME": user_cache,
        "PYTHONUSERBASE": site.getuserbase(),
        "TRITON_HOME": str(Path.home()),
        "FLASHINFER_WORKSPACE_BASE": str(Path.home()),
        "CUDA_CACHE_PATH": str(Path.home() / ".nv/ComputeCache"),
        # HAProxy's ports and files are fixed by default, so a second server on the machine would take over the first's.
        **dict(zip(_PORTS, map(str, free_ports(len(_PORTS))), strict=True)),
        **{name: str(home / file) for name, file in _HAPROXY_FILES.items()},
        # Ray would keep ingress up for 30 s after Ctrl-C, for the sake of a load balancer that is not there.
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
        # With the default of 5 s, tried three times, a busy machine fails to start.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20",
        **_HOUSEKEEPING,
    }
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "HOME": str(home),
        "HF_HOME": str(Path(os.environ.get("HF_HOME") or f"{user_cache}/huggingface").expanduser().absolute()),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes 127.0.0.1 the node's address, on any system
        "RAY_USAGE_STATS_ENABLED": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
    }


def free_ports(count: int) -> list[int]:
    """Returns `count` ports that will most likely still be free when Ray binds them, some seconds later."""
    candidates = random.SystemRandom().sample(_UNASSIGNED_PORTS, len(_UNASSIGNED_PORTS))
    ports = list(itertools.islice(filter(_is_free, candidates), count))
    if len(ports) < count:
        raise ConfigError(f"Ray needs {count} free ports from {_UNASSIGNED_PORTS[0]} to {_UNASSIGNED_PORTS[-1]}.")
    return ports


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True
