"""Endstop beside its peers, on the same workloads and the same machine."""
