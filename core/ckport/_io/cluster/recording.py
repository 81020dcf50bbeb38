"""What a writer would put in each file, as jobs. No byte of a tensor is read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..._ir.data import Data
from ..._ir.tensor import Tensor
from ..draft import Draft
from ..location import Location
from ..output import Output
from .jobs import Job, Span

#: The bytes that may travel through the scheduler for one result: headers, and data that is in no file.
MOST_SENT = 1 << 27


class CannotSpread(BaseException):
    """Says why a result must be written by one process. It passes through a writer that catches every `Exception`."""


@dataclass
class Part:
    """A range of a tensor's bytes."""

    tensor: Tensor
    start: int
    stop: int

    @property
    def data(self) -> Data:
        """A recipe that names only the blocks which this range needs."""
        return self.tensor.data.slice(self.start, self.stop)


class Recording(Draft):
    def __init__(self, destination: Location, root: str) -> None:
        super().__init__(destination, root)
        self.outputs: dict[str, Recorded] = {}
        self._held = 0

    def _open(self, name: str, compress: str | None) -> Output:
        self.outputs[name] = Recorded(compress, self._hold)
        return self.outputs[name]

    def _hold(self, size: int) -> None:
        self._held += size
        if self._held > MOST_SENT:
            raise CannotSpread("its format encodes the tensors by itself")


class Recorded(Output):
    def __init__(self, compress: str | None, hold: Callable[[int], None]) -> None:
        self.parts: list[Part] = []
        self._content: list[bytes | Data | Span] = []
        self._compress, self._hold, self._size = compress, hold, 0

    def job(self, file: Location, stage: str) -> Job:
        return Job([part.data for part in self.parts], self._content, file, self._compress, stage)

    def tell(self) -> int:
        return self._size

    def write(self, content: bytes | memoryview | Data) -> None:
        if not isinstance(content, Data):
            self._hold(len(content := bytes(content)))
        self._content.append(content)
        self._size += content.size if isinstance(content, Data) else len(content)

    def write_tensor(self, tensor: Tensor, start: int = 0, stop: int | None = None) -> None:
        stop = tensor.data.checked_stop(start, stop)
        if not self.parts or self.parts[-1].tensor is not tensor or self.parts[-1].stop != start:
            self.parts.append(Part(tensor, start, start))
        part = self.parts[-1]
        part.stop = stop
        self._content.append(Span(len(self.parts) - 1, start - part.start, stop - part.start))
        self._size += stop - start

    def write_observed(self, tensor: Tensor, observe: Callable[[bytes], object]) -> None:
        raise CannotSpread("its format stores checksums beside the tensors")

    def write_encoded(self, tensor: Tensor, edges: Sequence[int], encode: Callable[[bytes], bytes]) -> list[int]:
        raise CannotSpread("its format records the sizes of compressed chunks")

    def crc32(self, tensor: Tensor) -> int:
        raise CannotSpread("its format stores checksums beside the tensors")

    def write_later(self, size: int, make: Callable[[], bytes]) -> None:
        self.write(make())

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        pass
