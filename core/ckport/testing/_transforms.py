"""What every transform must do."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from .._contract.registry import Registry
from .._engine import like, transforming
from .._engine.context import start_operation
from .._ir.checkpoint import Checkpoint
from .._ir.data import Data
from .._ir.notes import Notes, collecting
from .._ir.paths import Path, quote_path
from .._ir.patterns import Pattern
from .._ir.tensor import Tensor
from ._compare import difference


class TransformContract:
    """Subclass this as `TestSomething`, set `transform`, and write `example`."""

    #: A spec, such as "scale 2 params/**".
    transform: str
    #: Patterns for the example's tensors that it is meant to leave out.
    drops: Sequence[str] = ()
    #: Plugins to load beside the installed ones.
    plugins: Sequence[object] = ()

    def example(self) -> Any:
        """A tree of NumPy arrays that the transform applies to."""
        raise NotImplementedError

    def template(self) -> Any:
        """What to give it as `like`, if it needs that."""
        return None

    def test_reads_no_tensor(self) -> None:
        ckpt, read = self._watched()
        self._apply(ckpt)
        assert not read, f"it read {quote_path(min(read, key=str))}. Defer that with `Tensor.from_function`."

    def test_is_pure(self) -> None:
        ckpt = Checkpoint.from_tree(self.example())
        before = ckpt.map_tensors(lambda tensor: Tensor(tensor.dtype, tensor.shape, Data.of(tensor.data.read())))
        problem = difference(self._apply(ckpt), self._apply(ckpt))
        assert problem is None, f"between two runs, {problem}. Keep no state, and seed what is random."
        problem = difference(ckpt, before)
        assert problem is None, f"in its input, {problem}. Make a new checkpoint, and leave the old one as it is."

    def test_loses_no_tensor(self) -> None:
        ckpt, read = self._watched()
        with collecting():
            for tensor in self._apply(ckpt).tensors.values():
                tensor.data.read()
        used = {ckpt.tensors[path] for path in read}
        for path, tensor in ckpt.tensors.items():
            meant = not tensor.nbytes or any(Pattern(text).matches(path) for text in self.drops)
            assert tensor in used or meant, f"{quote_path(path)} is lost. Keep it, or list it in `drops`."

    def _watched(self) -> tuple[Checkpoint, set[Path]]:
        """The example, and the set in which its tensors note that they have been read."""
        ckpt, read = Checkpoint.from_tree(self.example()), set[Path]()
        paths = {tensor: path for path, tensor in ckpt.tensors.items()}

        def chunks(tensor: Tensor) -> Iterator[bytes]:
            read.add(paths[tensor])
            yield from tensor.data.chunks()

        return ckpt.map_tensors(lambda t: Tensor(t.dtype, t.shape, Data.stream(t.nbytes, partial(chunks, t)))), read

    def _apply(self, ckpt: Checkpoint) -> Checkpoint:
        operation = start_operation(Registry(self.plugins), Notes())
        operation.like = like.template(self.template(), operation)
        with collecting():
            return transforming.apply(ckpt, [self.transform], "the example", operation)
