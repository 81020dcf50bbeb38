"""The CRC-32 of bytes that are read in ranges, in any order and on any threads."""

from zlib_ng.zlib_ng import crc32_combine


class RangeChecksums:
    __slots__ = ("_covered", "_ranges", "_size")

    def __init__(self, size: int) -> None:
        self._size, self._covered = size, 0
        self._ranges: dict[int, tuple[int, int]] = {}  # the stop and the CRC-32, by the start

    def add(self, start: int, stop: int, crc: int) -> bool:
        """Returns whether so much has been seen that it may be all."""
        if stop > start:
            self._ranges[start] = stop, crc
            self._covered += stop - start
        return self._covered >= self._size

    def whole(self, seed: int = 0) -> int | None:
        """None while there is a gap."""
        at, crc = 0, seed
        while at < self._size:
            if at not in self._ranges:
                return None
            stop, part = self._ranges[at]
            at, crc = stop, crc32_combine(crc, part, stop - at) if crc else part
        return crc

    def gaps(self) -> list[tuple[int, int]]:
        """The ranges that `whole` still needs."""
        found, at = [], 0
        for start, (stop, _) in sorted(self._ranges.items()):
            if start > at:
                found.append((at, start))
            if start >= at:
                at = stop
        return [*found, (at, self._size)] if at < self._size else found
