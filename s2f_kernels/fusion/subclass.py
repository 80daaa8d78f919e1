"""A subclass that overrides a few methods, and that the code of the class itself cannot notice."""

import copyreg
import operator
from typing import Any

_IDENTITY = "__module__", "__qualname__", "__doc__", "__firstlineno__"


class _Quiet:
    def __init_subclass__(cls) -> None:
        pass


def quietly(_: str, bases: tuple[type], members: dict[str, Any], metaclass: Any = None) -> Any:
    """Makes a subclass with its base's name, and calls neither `__init_subclass__` nor a metaclass.

    Those may demand a keyword, or register each class by its name.
    """
    (base,) = bases
    members = members | {name: getattr(base, name) for name in _IDENTITY if hasattr(base, name)}
    made: Any = type.__new__(metaclass or type(base), base.__name__, (_Quiet, base), members)
    made.__bases__ = bases
    return made


def unnoticed(front: Any) -> Any:
    """An empty subclass of `front`, which is a subclass of the user's class.

    In its method resolution order it stands *after* the user's class. So `super(type(self), self)`
    leads on to that one's bases, as it did before, where any usual subclass would recurse for ever.
    """
    (own,) = front.__bases__
    # Dynamo takes the first in the order to be the class itself, so that one is empty too.
    empty = quietly("", (front,), {})

    def is_ours(cls: type) -> bool:  # and not a subclass of ours, as FSDP makes
        return cls.__bases__ == (empty,)

    class Metaclass(type(own)):  # type: ignore[misc]
        def mro(cls) -> list[Any]:
            return [empty, front, own, cls, *own.__mro__[1:]] if is_ours(cls) else super().mro()

        def __setattr__(cls, name: str, value: Any) -> None:
            setattr(own, name, value) if is_ours(cls) else super().__setattr__(name, value)

    # A checkpoint that holds `type(model)` gets the user's class.
    copyreg.pickle(Metaclass, lambda _: (operator.getitem, ([own], 0)))
    return quietly("", (empty,), {}, Metaclass)
