"""The two ways to run a model over a batch: general and fused."""
