"""What every format must do."""

import dataclasses
import math
import os
import random
import shutil
import tempfile
import tracemalloc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import fsspec
import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

from .. import _api as api
from .._contract.entries import FormatEntry
from .._contract.registry import Registry
from .._contract.stores import Stat
from .._engine.context import start_operation
from .._engine.reading import sniffing
from .._engine.report import Report
from .._engine.writing.lowering import lower
from .._engine.writing.verifying import by_stored_name
from .._io.local import LocalStore
from .._io.location import Location, located
from .._io.storage import Connection, Storage
from .._io.view import View
from .._ir.checkpoint import Checkpoint
from .._ir.data import Data
from .._ir.errors import Error
from .._ir.notes import Notes, collecting
from .._ir.tensor import Tensor
from ._compare import difference
from ._strategies import checkpoints

_LARGE = 1 << 25
_SEEDED = settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)


def _floats(*shape: int) -> Tensor:
    count = math.prod(shape)
    return Tensor("float32", shape, Data.of(random.Random(count).randbytes(4 * count)))


class _CountingStore(LocalStore):
    """The local disk, counting the bytes that are read from it."""

    count = 0

    def open(self, path: str, stat: Stat) -> Any:
        store, file = self, super().open(path, stat)

        class Counting:
            stride, close = file.stride, staticmethod(file.close)

            def pread(self, offset: int, size: int) -> bytes:
                store.count += size
                return file.pread(offset, size)

        return Counting()


class FormatContract:
    """Subclass this as `TestSomething`, and set `format`. A format that only reads overrides `write`."""

    #: The format's name.
    format: str
    #: Options to write it with, such as "step=1".
    options = ""
    #: Plugins to load beside the installed ones.
    plugins: Sequence[object] = ()
    #: Whether opening leaves tensors in the file. It cannot where the whole file is compressed.
    lazy = True
    #: Whether a file says how many tensors it has. If not, one that is cut between two passes for a whole one.
    counts_tensors = True

    def shape(self, tree: dict[Any, Any]) -> Any:
        """Put a generated tree inside the one that the format needs, if it holds only a certain kind."""
        return tree

    def checkpoints(self) -> st.SearchStrategy[Checkpoint]:
        """The trees to try: by default, any whose tensors the format's `holds` allows."""
        return checkpoints(self._entry.checked.holds)

    def write(self, ckpt: Checkpoint, target: str) -> Report | None:
        return api.save(ckpt, target, format=f"{self.format} {self.options}", registry=self._registry)

    def test_gives_back_what_it_was_given(self, tmp_path: Path) -> None:
        @_SEEDED
        @given(self.checkpoints())
        def round_trip(generated: Checkpoint) -> None:
            ckpt = Checkpoint.from_tree(self.shape(generated.to_nodes()))
            with collecting():
                try:
                    native = lower(self._in_order(ckpt, tmp_path), self._entry.checked.holds, self.format, {})
                except Error:  # such as names that clash, which the core refuses before any writer runs
                    assume(False)
            target, report = self._written(ckpt, tempfile.mkdtemp(dir=tmp_path))
            found = self._open(target)
            whole = report is not None and not report.losses
            problem = difference(found, ckpt) if whole else self._difference_as_stored(found, ckpt, native)
            assert problem is None, f"after a round trip, {problem}. Fix `read` or `write`, or declare less in `holds`."

        round_trip()

    def test_is_told_by_its_content(self, tmp_path: Path) -> None:
        target, _ = self._written(self._example(), tmp_path)
        try:
            found = api.open(target, registry=self._registry).metadata.format
        except Error as error:
            found = str(error)
        assert found == self.format, f"its own file is not recognised ({found}). Fix `magic` or `sniff`."

    def test_claims_nothing_else(self, tmp_path: Path) -> None:
        (tmp_path / "noise").write_bytes(random.Random(0).randbytes(2000))
        (tmp_path / "notes.txt").write_text("Nothing to see here.\n")
        (tmp_path / "hollow").mkdir()
        for other in self._registry.formats.values():
            if other.writes and other.suffixes and other.refines is None and other is not self._entry:
                place = tmp_path / f"{other.name}{other.suffixes[0]}"
                for tree in ({"w": _floats(3, 2)}, _floats(3, 2)):  # some hold only a bare tensor
                    with suppress(Error):
                        api.save(tree, place, format=other.name, registry=self._registry)
        operation = start_operation(self._registry, Notes())
        for place in sorted(tmp_path.iterdir()):
            if self._entry.refines is None:
                is_claimed = sniffing.claims(self._entry, Location(place), operation)
            else:
                is_claimed = place.suffix not in ("", ".txt") and self._format_of(place) == self.format
            assert not is_claimed, (
                f"it claims {place.name}, which is not its own. Give it a `magic`, or narrow `sniff`."
            )

    def test_has_no_misspelt_method(self) -> None:
        faults = list(self._registry.faults(self._entry, load=True))
        assert not faults, faults[0]

    def test_opens_without_reading_tensors(self, tmp_path: Path) -> None:
        if not self.lazy:
            pytest.skip("the format is not lazy")
        target, _ = self._written(self._example(rows=2048), tmp_path)
        store = _CountingStore()
        place = located(View(Storage(), Connection(store)), Location(target).address)
        api.open(place, format=self.format, registry=self._registry)
        assert store.count < 1 << 19, (
            f"opening read {store.count:,} bytes, though headers are few. Make each tensor with `Tensor.from_range`."
        )

    def test_writes_in_constant_memory(self, tmp_path: Path) -> None:
        """A format that only reads is held to this while its file is converted."""
        block = random.Random(0).randbytes(1 << 16)
        large = Tensor("float32", (_LARGE // 4,), Data.stream(_LARGE, lambda: [block] * (_LARGE // len(block))))
        ckpt = Checkpoint.from_tree(self.shape({"w": large}))
        self._stream(self._written(self._example(), tmp_path / "first")[0])  # imports do not count
        work: Callable[[], object]
        if self._entry.writes:
            work, remedy = partial(self._written, ckpt, tmp_path), "Pass tensors to `out.write_tensor`."
        elif self.lazy:
            target, _ = self._written(ckpt, tmp_path)
            work, remedy = partial(self._stream, target), "Make each tensor with `Tensor.from_range`."
        else:
            pytest.skip("the format neither writes nor reads lazily")
        tracemalloc.start()
        try:
            work()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < _LARGE // 2, f"{'writing' if self._entry.writes else 'reading'} held {peak:,} bytes. {remedy}"

    def test_writes_the_same_bytes_each_time(self, tmp_path: Path) -> None:
        """A format that only reads must give the same tree, in the same order, for two copies of a file."""
        directories = [tmp_path / "a", tmp_path / "b"]
        if self._entry.writes:
            contents = []
            for directory in directories:
                self._written(self._example(), directory)
                contents.append({file.relative_to(directory): file.read_bytes() for file in _files(directory)})
            assert contents[0] == contents[1], "two writes differ. Leave out times and random names."
            return
        self._written(self._example(), directories[0])
        shutil.copytree(directories[0], directories[1])
        first, second = (self._open(self._target(directory)) for directory in directories)
        problem = difference(first, second) or (None if list(first) == list(second) else "the order differs")
        assert problem is None, f"between two copies of one file, {problem}. Let only the content decide."

    def test_leaves_out_nothing_in_silence(self, tmp_path: Path) -> None:
        """A second checkpoint at the end of a file becomes leaves, a loss or an error."""
        target, _ = self._written(self._example(rows=64), tmp_path / "first")
        self._written(self._example(rows=96), tmp_path / "second")
        alone = self._open(target)
        size, count = _size(alone), len(alone.tensors)
        file = max(_files(tmp_path / "first"), key=lambda each: each.stat().st_size)
        other = max(_files(tmp_path / "second"), key=lambda each: each.stat().st_size)
        file.write_bytes(file.read_bytes() + other.read_bytes())
        try:
            with collecting() as notes:
                found = self._stream(target)
        except Error:
            return
        assert notes.losses or (len(found.tensors) > count and _size(found) > size), (
            f"with a second checkpoint at the end of {file.name}, one of the two is left out and nothing says so. "
            "Call `ckport.note(..., loss=True)` for bytes that you do not read, or raise `ckport.Damaged`."
        )

    def test_a_missing_file_is_an_error_or_the_right_data(self, tmp_path: Path) -> None:
        target, _ = self._written(self._example(), tmp_path / "whole")
        whole = self._open(target)
        for file in _files(shutil.copytree(tmp_path / "whole", tmp_path / "less")):
            content = file.read_bytes()
            file.unlink()
            problem = self._silent_difference(tmp_path / "less" / os.path.basename(target), whole)
            assert problem is None, (
                f"without {file.name}, {problem}, and no error says so. "
                "Raise `ckport.Damaged`, or say what is missing in `Metadata.partial`."
            )
            file.write_bytes(content)

    def test_a_cut_file_is_an_error_or_the_right_data(self, tmp_path: Path) -> None:
        target, _ = self._written(self._example(), tmp_path / "whole")
        whole = self._open(target)
        cut = shutil.copytree(tmp_path / "whole", tmp_path / "cut")
        for file in _files(cut):
            content = file.read_bytes()
            for length in _cuts(content, whole, self.counts_tensors):
                file.write_bytes(content[:length])
                problem = self._silent_difference(cut / os.path.basename(target), whole)
                assert problem is None, (
                    f"with {file.name} cut to {length} bytes, {problem}, and no error says so. "
                    "Raise `ckport.Damaged` when a header promises more than is there. "
                    "If nothing in a file says how many tensors it has, set `counts_tensors = False`."
                )
            file.write_bytes(content)

    def test_a_failed_write_leaves_nothing(self, tmp_path: Path) -> None:
        if not self._entry.writes:
            pytest.skip("the format only reads")

        def failing() -> Iterator[bytes]:
            yield bytes(8)
            raise Error("the source failed")

        ckpt = Checkpoint.from_tree(
            self.shape({"a": _floats(2), "b": Tensor("float32", (4,), Data.stream(16, failing))})
        )
        try:
            self.write(ckpt, self._target(tmp_path))
        except Error:
            left = os.listdir(tmp_path)
        else:
            raise AssertionError("a tensor that fails was written without an error. Let errors pass through `write`.")
        assert not left, f"a failed write left {left}. Create files only with `target.create()`."

    def test_works_on_a_url(self, tmp_path: Path) -> None:
        local, _ = self._written(self._example(), tmp_path)
        directory = f"memory://{os.urandom(8).hex()}"
        if self._entry.writes:
            self._written(self._example(), directory)
        else:
            for file in _files(tmp_path):
                fsspec.filesystem("memory").pipe(
                    f"{directory}/{file.relative_to(tmp_path).as_posix()}", file.read_bytes()
                )
        try:
            problem = difference(self._open(self._target(directory)), self._open(local))
        except Error as error:
            problem = str(error).rstrip(".")
        assert problem is None, f"on a URL, {problem}. Do all I/O through `Location`."

    @cached_property
    def _registry(self) -> Registry:
        return Registry(self.plugins)

    @property
    def _entry(self) -> FormatEntry:
        return self._registry.formats[self.format]

    def _example(self, rows: int = 5) -> Checkpoint:
        return Checkpoint.from_tree(
            self.shape({"kernel": _floats(rows, 256 if rows > 5 else 3), "bias": _floats(rows)})
        )

    def _in_order(self, ckpt: Checkpoint, directory: Path) -> Checkpoint:
        """A format without names may have an order of its own, which its `prepare` gives."""
        if self._entry.checked.holds.names:
            return ckpt
        writer = start_operation(self._registry, Notes()).bind(self._entry)
        return writer.prepare(ckpt, Location(self._target(directory)), None)

    def _target(self, directory: object) -> str:
        return f"{directory}/example{''.join(self._entry.suffixes[:1])}"

    def _written(self, ckpt: Checkpoint, directory: object) -> tuple[str, Report | None]:
        target = self._target(directory)
        if "://" not in target:
            os.makedirs(str(directory), exist_ok=True)
        try:
            return target, self.write(ckpt, target)
        except Error as error:
            raise AssertionError(f"{error} Fix `write` or `read`, or declare less in `holds`.") from error

    def _open(self, target: str) -> Checkpoint:
        with warnings.catch_warnings(action="ignore"):
            return api.open(target, format=self.format, registry=self._registry)

    def _format_of(self, place: Path) -> str | None:
        return api.open(place, registry=self._registry).metadata.format

    def _stream(self, target: str) -> Checkpoint:
        """Open a checkpoint, and read each of its tensors to the end."""
        ckpt = self._open(target)
        for tensor in ckpt.tensors.values():
            for _ in tensor.data.chunks():
                pass
        return ckpt

    def _silent_difference(self, target: Path, whole: Checkpoint) -> str | None:
        """How a damaged copy differs from the whole, unless an error or a loss tells the user."""
        try:
            with collecting() as notes:
                problem = difference(self._open(str(target)), whole, structure=False)
        except Error:
            return None
        return None if notes.losses else problem

    def _difference_as_stored(self, found: Checkpoint, ckpt: Checkpoint, native: Checkpoint) -> str | None:
        """Where the format had to change the tree, it must give the changed one, or the original."""
        holds = dataclasses.replace(self._entry.checked.holds, int_keys=False)

        def named(each: Checkpoint) -> Checkpoint:
            return Checkpoint(by_stored_name(each, holds))

        return difference(found, ckpt, structure=False) and difference(named(found), named(native), structure=False)


def _cuts(content: bytes, whole: Checkpoint, between_tensors: bool) -> list[int]:
    """Lengths to cut a file to: some anywhere, and those at which one tensor's record may end."""
    starts = {content.find(tensor.data.read()): tensor.nbytes for tensor in whole.tensors.values()}
    ends = {start + size for start, size in starts.items() if start >= 0}
    anywhere = {len(content) * n // 12 for n in range(12)} | {max(len(content) - 1, 0)}
    return sorted(anywhere | ends if between_tensors else anywhere - ends)


def _size(ckpt: Checkpoint) -> int:
    return sum(tensor.nbytes for tensor in ckpt.tensors.values())


def _files(directory: Path) -> list[Path]:
    return sorted(file for file in directory.rglob("*") if file.is_file())
