# For KubeRay. Build examples/gpu/Dockerfile, push it to your registry, and name it below. Then:
#   kubectl create secret generic endstop --from-literal=api-key=KEY
#   kubectl apply -f examples/gpu/rayservice.yaml
#   kubectl port-forward service/endstop-serve-svc 8000
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: endstop
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    logging_config:
      enable_access_log: false
    applications:
      - name: endstop
        import_path: graphs.server:build
        args:
          require_api_key: true
          models:
            - id: Qwen/Qwen3-8B
              name: chat
              engine: vllm
              accelerator_type: L4
              tensor_parallel_size: 2
              autoscaling: {min_replicas: 1, max_replicas: 4}
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-gpus: "0"}
      template:
        spec:
          containers:
            - name: ray-head
              image: &image endstop:0.1.0
              env: &environment
                - name: ENDSTOP_API_KEY
                  valueFrom: {secretKeyRef: {name: endstop, key: api-key}}
                # Ray Serve's tuned data path. Every process of the cluster must agree on these.
                - {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                - {name: RAY_SERVE_HAPROXY_NBTHREAD, value: "1"}
                - {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "3600"}
                - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
                - {name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S, value: "0.2"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "8", memory: 16Gi}
    workerGroupSpecs:
      - groupName: l4
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        # The autoscaler must know of the type while there is no pod to ask.
        rayStartParams:
          resources: '"{\"accelerator_type:L4\": 1}"'
        template:
          spec:
            nodeSelector:
              nvidia.com/gpu.product: NVIDIA-L4
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                env: *environment
                resources:
                  limits: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "2"}
