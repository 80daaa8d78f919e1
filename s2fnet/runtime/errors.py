"""What tells a user's mistake from a fault of ours. NumPy and Pillow raise ValueError too."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args


class InputError(ValueError):
    """A wrong setting, or data or a checkpoint that cannot be used. Its message is for the user."""


def require(condition: object, name: str, needed: str, value: object) -> None:
    if not condition:
        raise InputError(f"{name} must be {needed}, got {value!r}")


def require_choice(name: str, value: object, choices: object) -> None:
    require(value in get_args(choices), name, f"one of {', '.join(get_args(choices))}", value)


def require_seed(seed: int) -> None:
    require(0 <= seed < 2**32, "seed", "between 0 and 2**32 - 1", seed)


@contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Puts the file's name before the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from error
