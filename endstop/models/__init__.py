"""Finding a checkpoint and resolving what it is."""
