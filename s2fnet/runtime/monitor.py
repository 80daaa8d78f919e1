"""How a job tells its caller what is going on."""

import logging

_LOG = logging.getLogger("s2fnet")


class Monitor:
    """Sends messages to the `s2fnet` logger. A subclass can show progress too."""

    def begin(self, task: str, total: int, done: int = 0) -> None:
        """A pass over `total` images starts."""

    def advance(self, images: int, loss: float | None = None) -> None:
        """So many more images are behind us."""

    def note(self, message: str) -> None:
        _LOG.info("%s", message)

    def warn(self, message: str) -> None:
        _LOG.warning("%s", message)

    def skip(self, path: str, cause: str) -> None:
        self.warn(f"skipped {path}: {cause}")

    def miss(self, path: str, cause: str) -> None:
        """A set, a folder or an archive cannot be read, so an unknown number of images is lost."""
        self.skip(path, cause)


LOG = Monitor()
