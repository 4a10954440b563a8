"""The variables that replicas start with. It imports nothing, so that a launcher can read it first."""

REPLICA_VARIABLES = {
    # OpenMP reads this as torch loads. Its threads would otherwise spin on the cores that the other stages need.
    "OMP_WAIT_POLICY": "PASSIVE",
    # Ray's limit is 4 MiB, and any body that ingress accepts must get through, with its images decoded.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
}
# It marks the replicas that `endstop serve` may fork with torch already imported. CUDA does not survive a fork.
CPU_MODEL_VARIABLES = {"ENDSTOP_CPU_MODEL": "1"}
