"""Whole-file compression, recognised by content."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from typing import Any

from .._contract.stores import StoreWriter
from .._ir.data import CHUNK, Data
from .._ir.errors import Damaged, Error
from .._ir.limits import check_limit

_MAGIC = {
    b"\x1f\x8b\x08": "gz",
    b"BZh": "bz2",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zst",
    b"\x04\x22\x4d\x18": "lz4",
}
# These two have no magic number, only their usual settings. For lzma, the size that follows them is "unknown".
_LZMA = re.compile(rb"\x5d\0\0..\xff{8}\0", re.DOTALL)
_ZLIB = (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")
_MODULES = {"gz": "zlib_ng.gzip_ng", "bz2": "bz2", "xz": "lzma", "lzma": "lzma", "lz4": "lz4.frame"}
_GRACE = 1 << 26  # any file may grow to this, whatever its ratio
MOST_LAYERS = 3  # counting the plain file; a gzipped copy of a gzipped file has as many


def method_of(head: bytes) -> str | None:
    if head.startswith(_ZLIB):
        return "zlib" if _inflates(head) else None
    if _LZMA.match(head):
        return "lzma"
    return next((method for magic, method in _MAGIC.items() if head.startswith(magic)), None)


def _inflates(head: bytes) -> bool:
    from zlib_ng import zlib_ng

    try:
        zlib_ng.decompressobj().decompress(head, CHUNK)
    except zlib_ng.error:  # type: ignore[misc]  # its stub is no exception
        return False
    return True


def decompress(data: Data, method: str, most: int | None = None) -> Iterator[bytes]:
    """Every stream in `data`, one after another, in bounded chunks and with its checksum checked; or `most` bytes."""
    total, chunks = 0, _chunks(data, method)
    while most is None or total < most:
        try:
            chunk = next(chunks, None)
        except Error:
            raise
        except Exception as error:  # each library has exceptions of its own
            raise Damaged(f"its {method} stream is broken ({error})") from error
        if chunk is None:
            return
        total += len(chunk)
        _check_inflation(total, data.size)
        yield chunk


class Inflation:
    """All that has come out of one archive or value. Layers that each keep to the limit would otherwise multiply."""

    def __init__(self, stored: int) -> None:
        self._stored, self._total = stored, 0
        self._counted: set[Hashable] = set()

    def add(self, key: Hashable, size: int) -> None:
        if key not in self._counted:
            self._counted.add(key)
            self._total += size
        self.check()

    def check(self) -> None:
        _check_inflation(self._total, self._stored)


def _check_inflation(total: int, stored: int) -> None:
    if total > _GRACE:
        check_limit("inflation", total // stored, "decompressed bytes for each compressed one")


def _chunks(data: Data, method: str) -> Iterator[bytes]:
    if method == "zst":
        return _zstd(data)
    return _zlib(data) if method == "zlib" else _through_file(data, method)


def _through_file(data: Data, method: str) -> Iterator[bytes]:
    from importlib import import_module
    from importlib.util import find_spec

    if method == "lz4" and find_spec("lz4") is None:
        raise Error("it is compressed with lz4, which is not installed", remedy="Run: pip install 'ckport[lz4]'")
    module = import_module(_MODULES[method])
    with module.open(data.open(), "rb") as file:
        yield from iter(lambda: file.read(CHUNK), b"")


def _zlib(data: Data) -> Iterator[bytes]:
    from zlib_ng import zlib_ng

    inflater = zlib_ng.decompressobj()
    for chunk in data.chunks():
        while chunk:
            if inflater.eof:
                inflater = zlib_ng.decompressobj()
            try:
                inflated = inflater.decompress(chunk, CHUNK)
            except zlib_ng.error as error:  # type: ignore[misc]  # its stub is no exception
                raise Damaged(f"its zlib stream is broken ({error})") from error
            yield inflated
            chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    if not inflater.eof:  # its checksum comes last, so no output can still be pending
        raise Damaged("its zlib stream is cut short")


def _zstd(data: Data) -> Iterator[bytes]:
    import zstandard

    decoder = zstandard.ZstdDecompressor().decompressobj()
    for chunk in data.chunks():
        # The library's bounded reader takes a cut stream for a whole one. Small inputs bound this one's output.
        for start in range(0, len(chunk), 1024):
            rest = chunk[start : start + 1024]
            while rest:
                if decoder.eof:
                    decoder = zstandard.ZstdDecompressor().decompressobj()
                yield decoder.decompress(rest)
                rest = decoder.unused_data if decoder.eof else b""
    if not decoder.eof:
        raise EOFError("it ends inside a frame")


class Compressing:
    """A sink that compresses on its way to another. The result holds no name and no time."""

    seekable = False

    def __init__(self, inner: StoreWriter, method: str) -> None:
        self._inner, self._written, self._encoder = inner, 0, _encoder(method)

    def reserve(self, offset: int, size: int) -> None:
        pass

    def pwrite(self, offset: int, chunk: bytes | bytearray | memoryview) -> None:
        self._pass(self._encoder.compress(bytes(chunk)))

    def close(self) -> None:
        self._pass(self._encoder.flush())
        self._inner.close()

    def abort(self) -> None:
        self._inner.abort()

    def _pass(self, chunk: bytes) -> None:
        self._inner.pwrite(self._written, chunk)
        self._written += len(chunk)


def _encoder(method: str) -> Any:
    if method == "gz":
        from zlib_ng import zlib_ng

        return zlib_ng.compressobj(2, wbits=31)  # weights barely compress, so a higher level only costs time
    if method == "bz2":
        import bz2

        return bz2.BZ2Compressor()
    if method == "xz":
        import lzma

        return lzma.LZMACompressor(preset=1)
    if method == "zst":
        import zstandard

        return zstandard.ZstdCompressor(write_checksum=True).compressobj()
    raise Error(f"{method!r} is not a compression method", remedy="Choose from gz, bz2, xz, zst.")
