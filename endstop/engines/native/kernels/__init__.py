"""CPU kernels for the Llama family, compiled by numba for the machine that runs them."""
