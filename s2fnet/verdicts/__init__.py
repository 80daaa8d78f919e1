"""From a score to an answer: lost evidence, calibration, and the rule."""
