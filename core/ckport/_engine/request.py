"""What a user asks to have read: a source, and what is done to it before it is written, loaded or shown."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from .._contract.registry import Registry
from .._contract.specs import parse_size
from .._io.location import Place
from .._io.scheduler import MEMORY
from .._ir.checkpoint import Checkpoint
from .._ir.errors import Error, explaining
from .._ir.notes import Notes, Spelling, as_keyword, collecting, current_notes
from . import like, transforming
from .context import start_operation
from .inputs import Choice, Opened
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
        operation.opened.insert(0, opened := source.open(self.step))
        operation.like = like.template(self.like, operation)
        result = transforming.apply(opened.checkpoint, self.transforms, source.place, operation)
        if operation.like is not None:
            with explaining("use", source.place):
                like.check(result, operation.like, operation.registry)
        return opened, result

    def step_numbers(self) -> list[Choice] | None:
        """Every step of the run, oldest first; None if the source is one checkpoint."""
        with self.start().running() as operation, collecting():
            source = self.source(operation)
            run = source.run()
            if run is None:
                return None
            numbers = {
                source.open_step(run, step).checkpoint.metadata.step if step.number is None else step.number
                for step in run.candidates("all")
            }
        return [*sorted(number for number in numbers if number is not None)] or [None]
