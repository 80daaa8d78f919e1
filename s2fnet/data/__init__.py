"""From files to batches of views: images, folders and labels, degradations, the loader."""
