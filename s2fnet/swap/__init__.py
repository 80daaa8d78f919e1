"""A migration: the two import paths that older pickles of fused models name."""
