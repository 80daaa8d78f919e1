"""Names that programs and pickles of the first release refer to."""

from typing import Any, NamedTuple


class FuseError(ValueError):
    """Nothing raises it: `fuse` takes any model."""


class Glue(NamedTuple):
    """Found in those pickles, and dropped as they are opened."""

    path: str
    kind: type
    settings: dict[str, Any]
