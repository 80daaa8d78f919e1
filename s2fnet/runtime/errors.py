"""What tells a user's mistake from a fault of ours. NumPy and Pillow raise ValueError too."""


class InputError(ValueError):
    """A wrong setting, or data or a checkpoint that cannot be used. Its message is for the user."""
