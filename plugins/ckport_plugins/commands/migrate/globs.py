"""Globs over any store. `*`, `?` and `[…]` stay inside one name, and `**` spans directories."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from ckport import Location, check_limit

_MAGIC = re.compile(r"[*?[]")


def split(pattern: str) -> tuple[str, list[str]]:
    """The text before the first name with a wildcard, and the names from there on; none if it has no wildcard."""
    if pattern.lower().startswith(("http://", "https://")):  # where `?` starts a query
        return pattern, []
    authority = re.match(r".*?://[^/]*", pattern)
    magic = _MAGIC.search(pattern, authority.end() if authority else 0)
    if magic is None:
        return pattern, []
    cut = pattern.rfind("/", 0, magic.start()) + 1
    return pattern[:cut], [name for name in pattern[cut:].split("/") if name not in ("", ".")]


def expand(directory: Location, names: Sequence[str], depth: int = 0) -> Iterator[tuple[str, bool]]:
    """The relative path of each match, and whether it is a directory. Hidden names match only a leading dot."""
    check_limit("depth", depth, "levels of directories")
    listing, (first, *rest) = directory.entries(), names
    if first == "**":
        yield from expand(directory, rest or ["*"], depth)
        rest = list(names)
    # A name that is there is meant as it stands, brackets and all.
    for name in [first] if first in listing else listing:
        if name != first and (not fnmatchcase(name, first) or (name[0] == "." and first[0] != ".")):
            continue
        if not rest:
            yield name, listing[name]
        elif listing[name]:
            yield from ((f"{name}/{path}", is_dir) for path, is_dir in expand(directory / name, rest, depth + 1))


def covers(pattern: str, path: str) -> bool:
    """Whether `pattern` names `path` or a directory above it.

    >>> covers("old/**/tmp*", "old/a/b/tmp1/model.pkl"), covers("old/*.pkl", "old/a/model.pkl")
    (True, False)
    """

    def fits(wanted: list[str], names: list[str]) -> bool:
        if not wanted or not names:
            return not wanted
        if wanted[0] == "**":
            return fits(wanted[1:], names) or fits(wanted, names[1:])
        return (wanted[0] == names[0] or fnmatchcase(names[0], wanted[0])) and fits(wanted[1:], names[1:])

    return fits(*([name for name in text.split("/") if name not in ("", ".")] for text in (pattern, path)))
