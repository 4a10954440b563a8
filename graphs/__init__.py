"""Builds the Ray Serve application from a validated config, with its placement, routing and autoscaling."""
