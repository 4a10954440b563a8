# Every key that release 5a4df33 knows, each with a value other than its default where it has another.
http_options:
  host: 0.0.0.0
  port: 8123

applications:
  - name: endstop
    import_path: graphs.server:build
    args:
      version: 1
      cache_dir: /var/cache/endstop
      max_body_bytes: 1000000
      max_open_requests: 100
      max_queued_requests: 50
      max_resumes: 1
      request_timeout_s: 600
      reader_timeout_s: 30
      cors_origins: [https://example.com]
      require_api_key: true
      log_requests: true
      compile_timeout_s: 5
      compile_memory_bytes: 1073741824
      images:
        allowed_hosts: [images.example.com]
        max_count: 4
        max_pixels: 1000000
        max_download_bytes: 500000
        timeout_s: 3
      autoscaling:
        ingress: {min_replicas: 2, max_replicas: 3, upscale_delay_s: 1, downscale_delay_s: 60, target_requests: 10}
        preprocess: {max_replicas: 2}
        postprocess: {max_replicas: 2}
      models:
        - id: org/chat
          name: chat
          revision: main
          trust_remote_code: true
          task: generate
          engine: native
          device: cpu
          dtype: int8
          kv_dtype: float16
          prefix_cache: false
          page_size: 32
          kv_cache_tokens: 4096
          max_model_len: 2048
          chat_template: "{{ messages[0].content }}"
          tool_format: hermes
          reasoning: false
          processor_args: {do_image_splitting: false}
          threads: 1
          step_timeout_s: 30
          engine_args:
            max_num_batched_tokens: 256
            max_num_seqs: 8
            fused: false
            prompt_lookup: false
            max_chunk_interval_s: 0.1
          autoscaling: {min_replicas: 0, max_replicas: 2, upscale_delay_s: 2, downscale_delay_s: 90, target_load: 0.5}
        - id: org/embedder
          task: embed
          pooling: mean
          gpus: 0.25
        - id: org/large
          engine: vllm
          accelerator_type: H100
          tensor_parallel_size: 2
          engine_args:
            pipeline_parallel_size: 2
            speculative_config: {method: ngram, num_speculative_tokens: 3}
            hf_overrides: {rope_theta: 10000}
            quantization: fp8
