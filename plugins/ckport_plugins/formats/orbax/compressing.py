"""The chunks of many tensors as zstd frames, made on every core in bounded memory."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING

from ckport import Error, Tensor, dtypes

from .chunking import grid_for

if TYPE_CHECKING:
    from concurrent.futures import Future

LEVEL = 1  # as Orbax has it; weights gain almost nothing from more
_THREADS = min(os.cpu_count() or 2, 8)
_AHEAD = 1 << 26  # bytes that have been read and not yet written
_WORTH_A_THREAD = 1 << 16


def frames(tensors: Iterable[Tensor]) -> Generator[bytes, None, None]:
    """One for each chunk of each tensor, in order. Close it to stop the threads."""
    from concurrent.futures import ThreadPoolExecutor

    import zstandard

    def compressor() -> zstandard.ZstdCompressor:  # one serves only one thread at a time
        return zstandard.ZstdCompressor(LEVEL, write_checksum=True)

    own, held = compressor(), 0
    waiting: deque[tuple[int, bytes | Future[bytes]]] = deque()

    def oldest() -> bytes:
        nonlocal held
        size, frame = waiting.popleft()
        held -= size
        return frame if isinstance(frame, bytes) else frame.result()

    with ThreadPoolExecutor(_THREADS, "ckport-zstd") as pool:
        for chunk in (chunk for tensor in tensors for chunk in _padded_chunks(tensor)):
            is_small = len(chunk) < _WORTH_A_THREAD
            waiting.append((len(chunk), own.compress(chunk) if is_small else pool.submit(compressor().compress, chunk)))
            held += len(chunk)
            while held > _AHEAD or len(waiting) > 2 * _THREADS:
                yield oldest()
        while waiting:
            yield oldest()


def _padded_chunks(tensor: Tensor) -> Iterator[bytes]:
    """In one pass, since a source that is itself compressed has no cheap ranges."""
    try:
        blocks, rest = tensor.data.chunks(), memoryview(b"")
        for chunk in grid_for(tensor.shape, dtypes.itemsize(tensor.dtype)).chunks:
            parts, missing = [], chunk.stop - chunk.start
            while missing:
                rest = rest or memoryview(next(blocks))
                parts.append(rest[:missing])
                rest, missing = rest[missing:], missing - len(parts[-1])
            yield b"".join([*parts, bytes(chunk.padding)])
    except Error as error:
        error.tensor = tensor
        raise
