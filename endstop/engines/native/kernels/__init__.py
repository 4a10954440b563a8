"""CPU kernels for the Llama family, compiled by numba for the machine that runs them.

A step is one call. Its threads claim tasks from shared counters, so none is woken or joined within it. `packing`
interleaves the rows of GGUF's blocks, so that each lane sums one output feature, and a page's keys are transposed, so
that lanes run along positions. Vectors have 32 lanes with AVX-512, and 16 otherwise.

No sum's order depends on the batch, the threads, the pages or where a prompt was cut. So a token's logits are the same
bits in any step.
"""
