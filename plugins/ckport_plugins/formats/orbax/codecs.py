"""The codecs of chunks. Decompression is a stream, since Orbax stores an unsharded array of any size as one chunk."""

import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from ckport import Damaged, Data

from ...inflating import inflated

LEVEL = 1  # of zstd, as Orbax has it; weights gain almost nothing from more
_BLOCK = 1 << 19
_thread = threading.local()


def zstd_frame(chunk: bytes) -> bytes:
    import zstandard

    if not hasattr(_thread, "compressor"):  # one serves only one thread at a time
        _thread.compressor = zstandard.ZstdCompressor(LEVEL, write_checksum=True)
    frame: bytes = _thread.compressor.compress(chunk)
    return frame


def unzstd(packed: Data, what: str) -> Iterator[bytes]:
    """A stream that is cut just ends early, which the caller's count of bytes shows."""
    import zstandard

    source: Any = packed.read() if packed.size <= _BLOCK else _as_file(packed.chunks())
    # Making a decompressor costs more than a small chunk does, so a thread keeps one that is not in use.
    decompressor = _thread.__dict__.pop("idle", None) or zstandard.ZstdDecompressor()
    reader = decompressor.stream_reader(source, read_across_frames=True)
    while True:
        try:
            block = reader.read(_BLOCK)
        except zstandard.ZstdError as error:
            raise Damaged(f"{what} does not decompress ({error})") from error
        if not block:
            break
        yield block
    _thread.idle = decompressor


def _as_file(chunks: Iterator[bytes]) -> SimpleNamespace:
    return SimpleNamespace(read=lambda size: next(chunks, b""))


def inflate(packed: Data, what: str) -> Iterator[bytes]:
    """A gzip or zlib stream, with its checksum checked."""
    return inflated(packed.chunks(), what, _BLOCK)


DECOMPRESSORS: dict[str, Callable[[Data, str], Iterator[bytes]]] = {"zstd": unzstd, "gzip": inflate, "zlib": inflate}
