"""From images to batches of views."""
