"""Swapping the fused kernels into a model that somebody else wrote."""
