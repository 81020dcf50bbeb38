"""How many values and containers a parser may make of a file."""

from functools import cached_property

from ckport import Location, check_limit, limit

_BYTES_FOR_AN_ITEM = 2  # a logged number takes at least this many in nearly every file


class ItemLimit:
    """The limit on leaves, and more for a large file. Decompressing earns none, so a small file can do only little."""

    def __init__(self, file: Location | None) -> None:
        self._file, self._least = file, limit("leaves")

    def check(self, count: int) -> None:
        if count > self._least and count > self._most:
            check_limit("leaves", self._least + 1, "leaves beyond those that the size of the file accounts for")

    @cached_property
    def _most(self) -> int:
        if self._file is None:
            return self._least
        as_stored = self._file.parent / self._file.name
        return self._least + as_stored.data().size // _BYTES_FOR_AN_ITEM
