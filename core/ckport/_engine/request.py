"""What a user asks to have read: a source, and what is done to it before it is written, loaded or shown."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from .._contract.bound import Number
from .._contract.formats import Step
from .._contract.registry import Registry
from .._contract.specs import parse_size
from .._io.location import Location
from .._io.scheduler import MEMORY
from .._ir.checkpoint import Checkpoint
from .._ir.errors import Error, explaining
from .._ir.notes import Notes, Spelling, as_keyword, collecting, current_notes
from . import like, live, ties, transforming
from .context import start_operation
from .inputs import Choice, Opened, Run
from .names import number_in, parse_name
from .operation import Operation
from .reading import sniffing
from .reading.opening import Source, naming_nested
from .transforming import Transform


@dataclass(frozen=True, kw_only=True)
class Request:
    src: Any  # a place, a `Checkpoint` or a live tree
    format: str | None = None
    step: Choice = None
    transforms: Iterable[str | Transform] = ()
    like: Any = None
    registry: Registry | None = None
    resolve: Callable[[str], str] | None = None
    fall_back: bool = True
    memory: int | str | None = None
    spelling: Spelling = as_keyword
    found: tuple[Run, Step] | None = None  # where `step` lies, if the run has been listed already

    def start(self, *, collects_notes: bool = False) -> Operation:
        """Unless it collects them for a report, its notes go to whoever is collecting, or else are warnings."""
        notes = current_notes()
        if collects_notes or not notes.is_collected:
            notes = Notes(self.spelling, collects_notes)
        operation = start_operation(self.registry, notes, self.resolve)
        operation.fall_back, operation.memory = self.fall_back, self._memory()
        return operation

    def _memory(self) -> int:
        if self.memory is None:
            return MEMORY
        try:
            size = parse_size(self.memory) if isinstance(self.memory, str) else int(self.memory)
        except ValueError:
            size = 0
        if size <= 0:
            given, example = self.spelling("memory", self.memory), self.spelling("memory", "1GB")
            raise Error(f"{given} is not a size", remedy=f"Write it as in {example}.")
        return size

    def source(self, operation: Operation) -> Source:
        operation.source, operation.source_format = operation.locate(self.src), self.format
        return Source(operation.source, self.format, operation)

    def open(self, operation: Operation) -> tuple[Checkpoint, Checkpoint]:
        """The source as it is, and the result of the transforms, held against `like`."""
        source = self.read(operation)
        subject = operation.source or source.metadata.source or "the tree"
        with naming_nested(source, operation):
            result = transforming.apply(source, self.transforms, subject, operation)
            if operation.like is not None:
                operation.like = like.in_nearer_names(operation.like, result, operation)
                with explaining("use", subject):
                    result = ties.tied_like(result, operation.like)
                    like.check(result, operation.like, operation.registry)
        return source, result

    def read(self, operation: Operation) -> Checkpoint:
        """The source as it is. One that is read from a place becomes the first that the operation has `opened`."""
        source = None if live.is_tree(self.src) else self.source(operation)
        # The template comes first, since a format without names takes them from it.
        operation.like = like.template(self.like, operation)
        if source is None:
            if self.step is not None or self.format is not None:
                options = f"{self.spelling('step', None)}= and {self.spelling('src_format', None)}="
                raise Error(f"{options} apply to a path, and the source is a tree", remedy="Leave them out.")
            with explaining("read", "the tree"):
                return live.flatten(self.src, operation.registry)
        if self.step == "all":
            raise Error("only a conversion can take every step", remedy="Choose one.").at(source.place, "read")
        opened = source.open(self.step) if self.found is None else _open_found(source, *self.found, operation)
        operation.opened.insert(0, opened)
        return opened.checkpoint

    def steps(self) -> list[Number]:
        """The numbers of the run's finished steps. A run that has not begun has none, but a damaged one is an error."""
        if (found := self.every_step()) is not None:
            return [each.step for each in found if isinstance(each.step, int | float)]
        with self.start().running() as operation, collecting():
            place = self.source(operation).place
            with explaining("read", place):
                has_begun = place.is_file() or _has_checkpoints(place, operation)
            if has_begun:
                self.read(operation)
        return []

    def every_step(self) -> list[Request] | None:
        """A request for each step of the run, oldest first; None if the source is one checkpoint."""
        with self.start().running() as operation, collecting():
            source = self.source(operation)
            run = source.run()
            if run is None:
                return None
            steps: dict[Number, Step] = {}
            for step in run.candidates("all"):
                number = source.open_step(run, step).checkpoint.metadata.step if step.number is None else step.number
                if number is not None:
                    steps.setdefault(number, step)
        requests = [replace(self, step=number, found=(run, steps[number])) for number in sorted(steps)]
        return requests or [replace(self, step=None)]


def _has_checkpoints(directory: Location, operation: Operation) -> bool:
    """Whether it is one, or has names like those of steps. Logs and configs may be there before the first."""
    names, registry = directory.names(), operation.registry

    def is_like_step(name: str) -> bool:
        parsed = parse_name(name, registry)
        if parsed is None or number_in(name, registry) is None:
            return False
        return not parsed.suffix or any(entry.has_suffix(name) for entry in registry.formats.values())

    return any(map(is_like_step, names)) or (bool(names) and sniffing.identify(directory, operation) is not None)


def _open_found(source: Source, run: Run, step: Step, operation: Operation) -> Opened:
    with explaining("read", source.place), operation.storage.caching_stats():
        return source.open_step(run, replace(step, location=operation.locate(step.location)))
