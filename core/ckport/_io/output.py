"""What a writer appends to. Its tensors go through the scheduler, in bounded chunks, on every core."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Self

from zlib_ng.zlib_ng import crc32

from .._contract.stores import Store, StoreWriter
from .._ir.checksums import RangeChecksums
from .._ir.data import CHUNK, Bytes, Data, discard
from .._ir.errors import Error
from .._ir.tensor import Tensor, blaming
from .compression import Compressing
from .encoding import Encoder
from .scheduler import SMALL, Scheduler

#: Is told each count of bytes that is done.
Advance = Callable[[int], object]

_UNSENT = 1 << 23  # what a sink that is not seekable may still hold when it is closed


def ignore_progress(count: int) -> None:
    pass


class Checksums:
    """The CRC-32 of tensors, noted as they stream by, so that neither zip nor verification reads a source twice."""

    def __init__(self, scheduler: Scheduler, advance: Advance = ignore_progress) -> None:
        self.scheduler, self.advance = scheduler, advance
        #: The large tensors that were uploaded whole and as they are, by their store, their file and their offset.
        self.uploaded: dict[tuple[Store, str, int], Tensor] = {}
        self._whole: dict[Tensor, int] = {}
        self._ranges: dict[Tensor, RangeChecksums] = {}

    def read(self, tensor: Tensor) -> bytes:
        """A small tensor's bytes."""
        chunk = self.scheduler.read(tensor)
        self._whole[tensor] = crc32(chunk)
        self.advance(len(chunk))
        return chunk

    def pour(self, tensor: Tensor, start: int, stop: int, write: Callable[[Bytes], object]) -> None:
        def passing(chunk: Bytes) -> None:
            self.scheduler.check_running()
            write(chunk)
            self.advance(len(chunk))

        with blaming(tensor):
            crc = self.scheduler.data(tensor).pour(start, stop, passing)
        self.add(tensor, start, stop, crc)

    def add(self, tensor: Tensor, start: int, stop: int, crc: int) -> None:
        self._ranges.setdefault(tensor, RangeChecksums(tensor.nbytes)).add(start, stop, crc)

    def measure(self, tensors: Collection[Tensor]) -> None:
        """Read tensors only for their checksums."""
        self.scheduler.add(tensors)
        for tensor in tensors:
            self._start(tensor)
        self.scheduler.finish()

    def _start(self, tensor: Tensor) -> None:
        if tensor.nbytes < SMALL:
            self.read(tensor)
            return
        for start, stop in self.scheduler.ranges(tensor):
            self.scheduler.run([tensor], self.pour, tensor, start, stop, discard)

    def __getitem__(self, tensor: Tensor) -> int:
        if tensor not in self._whole:
            ranges = self._ranges.setdefault(tensor, RangeChecksums(tensor.nbytes))
            self.scheduler.wait_for_reads()
            for start, stop in ranges.gaps():  # its writer did not use `write_tensor`
                self.pour(tensor, start, stop, discard)
            self._whole[tensor] = ranges.whole() or 0
        return self._whole[tensor]


class Output:
    """A file being written. Use it in a `with` block; large tensors may still be streaming when the block ends."""

    def __init__(
        self,
        sink: StoreWriter,
        checksums: Checksums,
        compress: str | None = None,
        file: tuple[Store, str] | None = None,
    ) -> None:
        self._sink = Compressing(sink, compress) if compress else sink
        self._file = None if compress else file  # where the bytes end up as they are
        self._checksums, self._scheduler = checksums, checksums.scheduler
        self._lock = threading.Lock()
        self._buffer, self._offset = bytearray(), 0
        self._is_parallel = False  # some of it is, or was, being copied by other threads
        self._users = 1  # the `with` block and each such copy; the last to leave closes the file
        self._holes: list[tuple[int, int, Callable[[], bytes]]] = []

    def tell(self) -> int:
        """The number of bytes written so far, before any compression."""
        return self._offset + len(self._buffer)

    def write(self, content: bytes | memoryview | Data) -> None:
        """Append bytes, such as a header or a companion file."""
        if isinstance(content, Data):
            self._scheduler.expect(content)
            for chunk in content.chunks():
                self.write(chunk)
            return
        self._buffer += content
        if len(self._buffer) >= CHUNK:
            self._flush()

    def write_tensor(self, tensor: Tensor, start: int = 0, stop: int | None = None) -> None:
        """Append a tensor's bytes, or those from `start` to `stop`."""
        if tensor.nbytes < SMALL:
            self.write(self._checksums.read(tensor)[start:stop])
            return
        stop = tensor.data.checked_stop(start, stop)
        if not self._sink.seekable:
            if self._file is not None and stop - start == tensor.nbytes:
                self._checksums.uploaded[*self._file, self.tell()] = tensor
            self._checksums.pour(tensor, start, stop, self.write)
        elif stop > start:
            shift = self._skip(stop - start) - start
            self._sink.reserve(shift + start, stop - start)
            for low, high in self._scheduler.ranges(tensor, start, stop):
                with self._lock:
                    self._is_parallel, self._users = True, self._users + 1
                self._scheduler.run([tensor], self._copy, tensor, low, high, shift + low)

    def write_observed(self, tensor: Tensor, observe: Callable[[bytes], object]) -> None:
        """Append a tensor, and show `observe` its chunks in order, as for a checksum. In a dry run it is not called."""

        def write(chunk: Bytes) -> None:
            observe(bytes(chunk))
            self.write(chunk)

        if tensor.nbytes < SMALL:
            write(self._checksums.read(tensor))
        else:
            self._checksums.pour(tensor, 0, tensor.nbytes, write)

    def write_encoded(self, tensor: Tensor, edges: Sequence[int], encode: Callable[[bytes], bytes]) -> list[int]:
        """Append `encode` of the tensor's bytes between each two edges, and return the sizes that they came to.

        `encode` runs on several threads at once. In a dry run it is not called, and the sizes are 0.
        """
        encoder = Encoder(edges, encode, self.write, self._scheduler)
        self._checksums.pour(tensor, edges[0], tensor.data.checked_stop(edges[0], edges[-1]), encoder.take)
        return encoder.finish()

    def crc32(self, tensor: Tensor) -> int:
        """The CRC-32 of a tensor that has been written. It waits for the copy, so call it through `write_later`."""
        return self._checksums[tensor]

    def write_later(self, size: int, make: Callable[[], bytes]) -> None:
        """Append the `size` bytes that `make` returns once the tensors before them have been copied."""
        if self._is_parallel:
            self._holes.append((self._skip(size), size, make))
        else:
            self.write(_exactly(size, make()))

    def _copy(self, tensor: Tensor, start: int, stop: int, offset: int) -> None:
        def write(chunk: Bytes) -> None:
            nonlocal offset
            self._sink.pwrite(offset, chunk)
            offset += len(chunk)

        self._checksums.pour(tensor, start, stop, write)
        self._leave()

    def _leave(self) -> None:
        # A job that waited for the others in order to close would idle a thread for each file of a directory.
        with self._lock:
            self._users -= 1
            is_last = not self._users
        if is_last:
            self._sink.close()

    def _flush(self) -> None:
        if self._buffer:
            self._sink.pwrite(self._offset, self._buffer)
            self._offset, self._buffer = self.tell(), bytearray()

    def _skip(self, size: int) -> int:
        self._flush()
        self._offset += size
        return self._offset - size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is not None:
            return  # the staging place stops the threads, and only then closes the file
        self._flush()
        for offset, size, make in self._holes:
            self._sink.pwrite(offset, _exactly(size, make()))
        if self._sink.seekable:
            self._leave()
        else:  # closing may mean an upload
            self._scheduler.in_background(min(self._offset, _UNSENT), self._leave)


def _exactly(size: int, content: bytes) -> bytes:
    if len(content) != size:
        raise Error(f"write_later was promised {size} bytes and given {len(content)}.")
    return content
