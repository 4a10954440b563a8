"""The native engine's parts for a GPU. Those that use Triton are imported late, since only CUDA builds bring it."""
