"""Validated config in, bound Ray Serve deployments out."""
