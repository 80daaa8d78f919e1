"""Puts calls off, and runs them when their results are needed."""
