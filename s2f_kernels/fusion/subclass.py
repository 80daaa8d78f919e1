"""A subclass that overrides a few methods, and that the code of the class itself cannot notice."""

import copyreg
import operator
from typing import Any


class _Quiet:
    def __init_subclass__(cls) -> None:
        """Hides the user's hook, which may demand a keyword, or register each class by its name."""


def unnoticed_subclass(own: Any, overrides: type) -> Any:
    """An empty subclass with the name of `own`. Attributes are looked up in `overrides` first.

    In its method resolution order it stands *after* `own`. So `super(type(self), self)` leads on to
    the bases of `own`, as it did before, where any usual subclass would recurse without end.
    """

    def is_ours(cls: type) -> bool:  # and not a subclass of ours, as FSDP makes
        return cls.__bases__ == (own,)

    class Metaclass(type(own)):  # type: ignore[misc]
        def mro(cls) -> list[Any]:
            ours = [*overrides.__mro__[:-1], own, cls, _Quiet, *own.__mro__[1:]]
            return ours if is_ours(cls) else super().mro()

        def __setattr__(cls, name: str, value: Any) -> None:
            setattr(own, name, value) if is_ours(cls) else super().__setattr__(name, value)

    # A checkpoint that holds `type(model)` gets the user's class.
    copyreg.pickle(Metaclass, lambda cls: (operator.getitem, (cls.__bases__, 0)))
    names = {"__module__": own.__module__, "__qualname__": own.__qualname__, "__doc__": own.__doc__}
    return type.__new__(Metaclass, own.__name__, (own,), names)  # the user's metaclass never hears
