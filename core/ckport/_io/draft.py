"""What a writer is given as its target, and the list of what it creates there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .._contract.stores import Store
from .._ir.data import Data
from .._ir.errors import Error
from .._ir.tensor import Tensor
from .location import Location, located
from .output import Output
from .view import View


@dataclass
class Created:
    """The files of a result, by their names in the directory that holds its destination."""

    names: dict[str, None] = field(default_factory=dict)  # in the order of publishing
    renewed: set[str] = field(default_factory=set)  # those that each save replaces unasked
    superseded: set[str] = field(default_factory=set)  # other names of the same checkpoint

    @property
    def commit(self) -> str:
        return next(reversed(self.names))


class Draft(View):
    """A view in which files can be created. Those under `root` stand for places at and beside `destination`."""

    def __init__(self, destination: Location, root: str) -> None:
        super().__init__(destination.view.storage, destination.view.connection)
        self._destination, self._root = destination, root
        self.created = Created()
        self.target = located(self, destination.address._replace(path=f"{root}/{destination.name}"))

    def create(self, path: str, compress: str | None, replace: bool, instead_of: str | None) -> Output:
        name = self._relative(path)
        if name in self.created.names:
            raise Error(f"two parts of the checkpoint would both be the file {name}.")
        output = self._open(name, compress)
        self.created.names[name] = None
        if replace:
            self.created.renewed.add(name)
        if instead_of is not None:
            self.created.superseded.add(self._relative(instead_of))
        return output

    def commit_with(self, file: Location | None) -> None:
        """Publish `file` last. By default, that is the last one made."""
        if file is not None and (name := self._relative(file.path)) in self.created.names:
            self.created.names[name] = self.created.names.pop(name)

    def published(self, path: str) -> tuple[View, str] | None:
        if not f"{path}/".startswith(f"{self._root}/"):
            return None
        directory = self._destination.parent
        return self.fresh(), (directory if path == self._root else directory / self._relative(path)).path

    def _open(self, name: str, compress: str | None) -> Output:
        raise NotImplementedError

    def _relative(self, path: str) -> str:
        if not path.startswith(self._root + "/"):
            raise Error("a plugin creates files only beside or under its target.")
        return path[len(self._root) + 1 :]


class Rehearsal(Draft):
    """Learns which files a writer creates, without storing a byte or reading a tensor."""

    def __init__(self, destination: Location) -> None:
        super().__init__(destination, (destination.parent / f"{Store.HIDDEN}rehearsal").path)

    def _open(self, name: str, compress: str | None) -> Output:
        return _Discarding()


class _Discarding(Output):
    def __init__(self) -> None:
        self._size = 0

    def tell(self) -> int:
        return self._size

    def write(self, content: bytes | memoryview | Data) -> None:
        self._size += content.size if isinstance(content, Data) else len(content)

    def write_tensor(self, tensor: Tensor, start: int = 0, stop: int | None = None) -> None:
        self._size += (tensor.nbytes if stop is None else stop) - start

    def write_observed(self, tensor: Tensor, observe: Callable[[bytes], object]) -> None:
        self.write_tensor(tensor)

    def write_encoded(self, tensor: Tensor, edges: Sequence[int], encode: Callable[[bytes], bytes]) -> list[int]:
        return [0] * (len(edges) - 1)

    def crc32(self, tensor: Tensor) -> int:
        return 0

    def write_later(self, size: int, make: Callable[[], bytes]) -> None:
        self._size += size

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        pass
