"""The models: their description, their layers, running them, and their checkpoints."""
