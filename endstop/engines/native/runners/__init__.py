"""The two ways to run a model over a batch: general and fused.

The general path runs an unmodified transformers class on a packed batch, with its attention replaced. At load, its
logits are compared with the model's own, and a model that differs is refused. `fused` and `cuda` have our own kernels.
"""
