"""From a file to pixels, and what is done to them."""
