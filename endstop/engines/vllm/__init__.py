"""vLLM behind the `Engine` and `Pooler` protocols."""
