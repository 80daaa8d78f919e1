"""Scoring files: predictions, and the measures of a benchmark."""
