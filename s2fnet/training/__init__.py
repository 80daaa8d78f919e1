"""Training: its recipe, a step, a run, and the run's folder."""
