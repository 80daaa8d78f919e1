"""Class folders, and which of two on one path gives the label."""

from dataclasses import dataclass

from s2fnet.data.datasets.tree import Folder
from s2fnet.runtime.errors import InputError

REAL, FAKE = 0, 1
CLASS_NAMES = ("real", "fake")

# How surely a name means a class: "nature" is often a category, and "0_real" never.
LOOSE, PLAIN, NUMBERED = range(3)
_CLASSES = {
    "nature": (REAL, LOOSE),
    "ai": (FAKE, LOOSE),
    "real": (REAL, PLAIN),
    "fake": (FAKE, PLAIN),
    "0_real": (REAL, NUMBERED),
    "1_fake": (FAKE, NUMBERED),
}


@dataclass
class Claim:
    """A folder's claim to label all that lies below it."""

    path: str
    label: int
    strength: int
    paired: bool  # a folder of the other class lies beside it
    among_others: bool = False  # so does a folder of no class
    overruled: bool = False  # by class folders inside it, so it names a set or a category


Claims = tuple[Claim, ...]


def is_class(folder: Folder) -> bool:
    return folder.name.lower() in _CLASSES


def holds_labels(folder: Folder) -> bool:
    """Whether a class folder or a .cls member lies there, or might if all could be read."""
    return any(
        is_class(inner) or inner.fault or any(files.label is not None for files in inner.files)
        for inner in folder.walk()
    )


def claims_among(folders: list[Folder]) -> dict[str, Claim]:
    """By path, for those of one parent's folders that have a class's name."""
    named = {f.path: _CLASSES[f.name.lower()] for f in folders if is_class(f)}
    paired = len({label for label, _ in named.values()}) == 2
    others = len(named) < len(folders)
    return {path: Claim(path, *meaning, paired, others) for path, meaning in named.items()}


def extended(claims: Claims, inner: Claim) -> Claims:
    """The claims on what lies below `inner`. Raises if the tree supports neither of two labels."""
    for outer in reversed(claims):
        if outer.overruled or outer.label == inner.label:
            continue
        if _is_category_in(inner, outer):
            return claims
        if not _overrules(inner, outer):
            raise ambiguity(inner.path, CLASS_NAMES[inner.label], outer)
        outer.overruled = True
    return (*claims, inner)


def _is_category_in(inner: Claim, outer: Claim) -> bool:
    """As in `1_fake/nature`, or `fake/{anime,real}` beside `real`."""
    if inner.paired or inner.strength == NUMBERED:
        return False
    alike = inner.strength == outer.strength and outer.paired and inner.among_others
    return alike or inner.strength < outer.strength


def _overrules(inner: Claim, outer: Claim) -> bool:
    """As in `nature/{real,fake}`: better evidence of one kind, and no worse of the other."""
    ours, theirs = (inner.paired, inner.strength), (outer.paired, outer.strength)
    return ours != theirs and inner.paired >= outer.paired and inner.strength >= outer.strength


def standing(claims: Claims) -> Claim | None:
    return next((claim for claim in reversed(claims) if not claim.overruled), None)


def ambiguity(path: str, own: str, outer: Claim) -> InputError:
    return InputError(
        f"{path}: cannot tell whether this is {own}, or {CLASS_NAMES[outer.label]} as part of "
        f"{outer.path}. Rename or move one of the two"
    )
