"""Recognises the calls that our kernels can stand in for."""
