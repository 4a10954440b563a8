"""The config: the Ray Serve application's `args`, validated. docs/configuration.md describes each key."""
