"""The fused path: loads a model of the Llama family for the CPU kernels, and runs it."""
