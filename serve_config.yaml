# The default application. docs/configuration.md describes every key.
http_options:
  host: 127.0.0.1
  port: 8000

# Ray Serve's tuned data path. The controller and the replicas must agree on these.
# HAProxy exists for Linux only; elsewhere `make serve` and `endstop serve` leave it out.
controller_options:
  runtime_env:
    env_vars: &data_path
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_HAPROXY_NBTHREAD: "1"
      # Both run ten times a second by default, on cores that a model may need.
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.25"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "10000"
      # HAProxy reloads when ingress scales, and would cut the streams that it has after 120 s.
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
      # Ray restarts a dead HAProxy after three failed checks, which by default come 10 s apart.
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "0.2"
      # A replica that has stopped answering is killed, and not given time to finish its streams.
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"

logging_config:
  enable_access_log: false

applications:
  - name: endstop
    import_path: graphs.server:build
    runtime_env:
      env_vars: *data_path
    args:
      cache_dir: ~/.cache/endstop
      models:
        - id: ibm-granite/granite-4.0-350m
        - id: sentence-transformers/all-MiniLM-L6-v2
