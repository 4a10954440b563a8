"""The get-or-build cache for everything that depends only on a model or a grammar."""
