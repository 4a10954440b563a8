# Another application for cluster.yaml: one model that no node can hold. Mount it in place of serve_config.yaml.
http_options:
  host: 0.0.0.0
  port: 8000

controller_options:
  runtime_env:
    env_vars: &data_path
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_HAPROXY_NBTHREAD: "1"
      # HAProxy reloads when ingress scales, and would cut the streams that it has after 120 s.
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
      # A replica that has stopped answering is killed, and not given time to finish its streams.
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "0.2"

logging_config:
  enable_access_log: false

applications:
  - name: endstop
    import_path: graphs.server:build
    runtime_env:
      env_vars: *data_path
    args:
      require_api_key: true  # ENDSTOP_API_KEY, in the environment in which the head node's Ray starts
      models:
        # Each replica takes two nodes. A layer is split over one node's four GPUs, and the layers over the two nodes.
        - id: Qwen/Qwen2.5-72B-Instruct
          name: largest
          engine: vllm
          accelerator_type: L40S
          tensor_parallel_size: 4
          multi_node: true  # `auto` goes by the nodes that are up, and at first there are none
          autoscaling: {min_replicas: 1, max_replicas: 2}
          engine_args:
            pipeline_parallel_size: 2
