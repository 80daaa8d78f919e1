"""Our formats, and the authors'."""
