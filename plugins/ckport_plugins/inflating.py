"""Deflate as a stream, for zip members and for chunks in gzip or zlib."""

from collections.abc import Iterable, Iterator

from zlib_ng import zlib_ng

from ckport import Damaged

_RAW, _GZIP_OR_ZLIB = -15, 32 + 15


def inflated(chunks: Iterable[bytes], what: str, block_size: int, *, is_raw: bool = False) -> Iterator[bytes]:
    """Blocks of at most `block_size` bytes. A stream that is not raw has a header, and its checksum is checked."""
    inflater = zlib_ng.decompressobj(_RAW if is_raw else _GZIP_OR_ZLIB)
    for chunk in chunks:
        block = b""
        while (chunk or len(block) == block_size) and not inflater.eof:  # after a full block, more may be pending
            try:
                block = inflater.decompress(chunk, block_size)
            except zlib_ng.error as error:  # type: ignore[misc]  # its stub is no exception
                raise Damaged(f"{what} does not decompress ({error})") from error
            chunk = inflater.unconsumed_tail
            yield block
    if not inflater.eof and not is_raw:  # whatever holds a raw stream has its size and checksum
        raise Damaged(f"{what} is cut short")
