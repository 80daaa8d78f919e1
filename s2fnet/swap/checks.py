class Glue:
    """The first release's notes on a model. Nothing reads them, so each opens as None."""

    def __new__(cls, *_: object) -> None:  # type: ignore[misc]
        return None
