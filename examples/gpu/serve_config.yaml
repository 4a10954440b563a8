# The application for cluster.yaml.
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
      autoscaling:
        ingress: {max_replicas: 4}
        preprocess: {max_replicas: 4}
        postprocess: {max_replicas: 8}
      models:
        # Half a GPU for each replica. The first request starts one, and a node for it.
        - id: HuggingFaceTB/SmolLM2-360M-Instruct
          name: small
          engine: vllm
          accelerator_type: L4
          gpus: 0.5
          autoscaling: {min_replicas: 0, max_replicas: 8}
        # Four GPUs of one node for each replica.
        - id: Qwen/Qwen3-32B
          name: large
          engine: vllm
          accelerator_type: L40S
          tensor_parallel_size: 4
          autoscaling: {min_replicas: 1, max_replicas: 2}
          engine_args:
            quantization: fp8
            max_num_seqs: 128
