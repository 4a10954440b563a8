"""vLLM behind the `Engine` protocol. Only `internals`, `engine` and `loader` need it installed."""
