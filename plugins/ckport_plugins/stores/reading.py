"""Reading where each request is dear.

Large ranges are fetched as they are. Small ones go through a cache of blocks, and a miss fetches the more of its
neighbourhood the more of that has been used: a run of small tensors costs few requests, while headers that lie far
apart cost one block each.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

_BLOCK = 1 << 14
_DIRECT = 1 << 19  # a range this large is worth a request of its own
_MOST_AHEAD = 256  # blocks
_MOST_KEPT = 1536  # blocks, for all of a connection's files


@dataclass(slots=True)
class _Block:
    content: bytes
    used: bool = False


@dataclass
class BlockCache:
    """One connection's."""

    blocks: OrderedDict[tuple[Hashable, int], _Block] = field(default_factory=OrderedDict)  # least recently used first
    lock: threading.Lock = field(default_factory=threading.Lock)


class Reader:
    """A remote file. Readers with equal `identity` share what they have fetched."""

    stride = 1 << 22

    def __init__(self, fetch: Callable[[int, int], bytes], size: int, identity: Hashable, cache: BlockCache) -> None:
        self._blocks, self._lock = cache.blocks, cache.lock
        self._fetch, self._size, self._identity = fetch, size, identity

    def pread(self, offset: int, size: int) -> bytes:
        if size >= _DIRECT:
            return self._fetch(offset, offset + size)
        wanted = range(offset // _BLOCK, (offset + size - 1) // _BLOCK + 1)
        with self._lock:
            found = {number: block for number in wanted if (block := self._blocks.get((self._identity, number)))}
            missing = [number for number in wanted if number not in found]
            span = self._widened(missing[0], missing[-1] + 1) if missing else None
        if span:
            content = self._fetch(span.start * _BLOCK, min(span.stop * _BLOCK, self._size))
            found |= {number: _Block(content[at * _BLOCK : (at + 1) * _BLOCK]) for at, number in enumerate(span)}
        with self._lock:
            for number, block in found.items():
                block.used |= number in wanted
                self._blocks[self._identity, number] = block
                self._blocks.move_to_end((self._identity, number))
            while len(self._blocks) > _MOST_KEPT:
                self._blocks.popitem(last=False)
        start = offset % _BLOCK
        return b"".join(found[number].content for number in wanted)[start : start + size]

    def close(self) -> None:
        pass

    def _widened(self, start: int, stop: int) -> range:
        """The blocks to fetch: onward as far as those behind were used, and the other way round."""
        ahead, back = self._momentum(start - 1, -1), self._momentum(stop, 1)
        end = -(-self._size // _BLOCK)
        while ahead and stop < end and (self._identity, stop) not in self._blocks:
            ahead, stop = ahead - 1, stop + 1
        while back and start > 0 and (self._identity, start - 1) not in self._blocks:
            back, start = back - 1, start - 1
        return range(start, stop)

    def _momentum(self, first: int, direction: int) -> int:
        """The longest stretch of blocks from `first` of which half were used."""
        used = longest = 0
        for length in range(1, _MOST_AHEAD + 1):
            block = self._blocks.get((self._identity, first + (length - 1) * direction))
            used += block is not None and block.used
            if 2 * used >= length:
                longest = length
        return longest
