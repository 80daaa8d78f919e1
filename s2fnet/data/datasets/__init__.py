"""Finding the images of a job, with their labels and splits."""
