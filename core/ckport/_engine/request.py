"""What a user asks to have read: a source, and what is done to it before it is written, loaded or shown."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from .._contract.bound import Number
from .._contract.formats import Step
from .._contract.registry import Registry
from .._contract.specs import parse_size
from .._io.location import Place
from .._io.scheduler import MEMORY
from .._ir.checkpoint import Checkpoint
from .._ir.errors import Error, explaining
from .._ir.notes import Notes, Spelling, as_keyword, collecting, current_notes
from . import like, transforming
from .context import start_operation
from .inputs import Choice, Opened, Run
from .operation import Operation
from .reading.opening import Source
from .transforming import Transform


@dataclass(frozen=True, kw_only=True)
class Request:
    src: Place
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

    def open(self, operation: Operation) -> tuple[Opened, Checkpoint]:
        """The source as it is, and the result of the transforms, held against `like`."""
        source = self.source(operation)
        if self.step == "all":
            raise Error("only a conversion can take every step", remedy="Choose one.").at(source.place, "read")
        opened = source.open(self.step) if self.found is None else _open_found(source, *self.found, operation)
        operation.opened.insert(0, opened)
        operation.like = like.template(self.like, operation)
        result = transforming.apply(opened.checkpoint, self.transforms, source.place, operation)
        if operation.like is not None:
            operation.like = like.in_nearer_names(operation.like, result, operation)
            with explaining("use", source.place):
                like.check(result, operation.like, operation.registry)
        return opened, result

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


def _open_found(source: Source, run: Run, step: Step, operation: Operation) -> Opened:
    with explaining("read", source.place), operation.storage.caching_stats():
        return source.open_step(run, replace(step, location=operation.locate(step.location)))
