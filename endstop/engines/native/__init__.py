"""The embedded engine. It needs only torch, transformers, numpy and numba."""
