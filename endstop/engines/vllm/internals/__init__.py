"""Every use of what vLLM does not promise to keep. pyproject.toml pins the version, and `make test-vllm` tests it."""
