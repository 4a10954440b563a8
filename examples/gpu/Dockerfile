# One image for the head and the workers. From the repository's root:
#   docker build -f examples/gpu/Dockerfile -t endstop:0.1.0 .
FROM vllm/vllm-openai:v0.35.0

# KubeRay's probes use wget, and Ray's cluster launcher uses rsync.
RUN apt-get update && apt-get install -y --no-install-recommends rsync wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md serve_config.yaml /opt/endstop/
COPY deployments /opt/endstop/deployments
COPY endstop /opt/endstop/endstop
COPY endstop_cli /opt/endstop/endstop_cli
COPY graphs /opt/endstop/graphs
RUN python3 -m pip install --no-cache-dir '/opt/endstop[vllm]'

# No usage reports. Without that file, Ray asks the cloud metadata addresses where it runs, reports or no.
ENV RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1
RUN echo '{}' > ~/ray_bootstrap_config.yaml

ENTRYPOINT []
