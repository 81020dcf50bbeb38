"""A write that is settled in everything but its bytes."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial

from ..._contract.formats import Step
from ..._io import archives
from ..._io.draft import Created, Draft, Rehearsal
from ..._io.location import Location, Place
from ..._ir.checkpoint import Checkpoint
from ..._ir.errors import Bug, Damaged, Error, explaining
from ..._ir.notes import collecting
from .. import like
from ..operation import Operation
from ..reading import completeness, opening, parsing
from . import removal
from .choosing import choose_format
from .lowering import lower
from .placing import Placement, place
from .removal import Replacement


@dataclass(frozen=True)
class Destination:
    """Where the user wants a result."""

    place: Place
    format: str | None = None
    as_step: bool = False  # it is a run directory, to which the result is added
    beside: Placement | None = None  # that of another step in that directory, if one is settled


@dataclass
class Plan:
    placement: Placement
    source: Checkpoint  # as it was read
    prepared: Checkpoint  # after the transforms and the format's `prepare`
    native: Checkpoint  # what the writer is given

    @classmethod
    def to_save(cls, ckpt: Checkpoint, destination: Destination, operation: Operation) -> Plan:
        target = operation.locate(destination.place, is_input=False)
        with explaining("write", target):
            _refuse_archive(target, operation)
            writer = choose_format(ckpt, target, destination.format, operation, as_step=destination.as_step)
        with explaining("write", target, plugin=str(writer)), operation.storage.caching_stats():
            placement = place(ckpt, target, writer, operation, as_step=destination.as_step, beside=destination.beside)
            removal.refuse_part(placement, ckpt.metadata.source)
            numbered = ckpt if placement.step is None else ckpt.with_metadata(step=placement.step)
            prepared = writer.prepare(numbered, Location(placement.target), placement.step)
            return cls(placement, ckpt, prepared, lower(prepared, writer.holds, writer.name, writer.options))

    @classmethod
    def to_convert(cls, source: Checkpoint, result: Checkpoint, destination: Destination, operation: Operation) -> Plan:
        """Unlike a tree that a program saves, a file's content must be shown to be whole."""
        if operation.source is not None:
            first, *others = operation.opened
            completeness.refuse_piece(first, [each for each in others if each.checkpoint is not operation.like])
        if operation.like is not None:
            result = like.conform(result, operation.like, operation.registry)
        plan = cls.to_save(result, destination, operation)
        plan.source = source
        with explaining("write", plan.placement.target):
            formats_of = partial(opening.nested_formats, operation=operation)
            completeness.check_bytes(result, plan.native, plan.placement.writer.name, formats_of, operation)
        return plan

    @property
    def operation(self) -> Operation:
        return self.placement.operation

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.native.tensors.values())

    @cached_property
    def rehearsed(self) -> Created:
        """The files that the writer will create; none if it cannot work without reading them back."""
        rehearsal = Rehearsal(self.placement.target)
        try:
            with self.explaining():
                self.run_writer(rehearsal)
        except (Damaged, Bug):
            return Created()
        return rehearsal.created

    @cached_property
    def surplus(self) -> list[Step]:
        """The steps that keep= prunes."""
        step = self.placement.step
        with self.explaining():
            return [] if step is None else removal.surplus(self.placement, [step])

    def replacement(self) -> Replacement:
        """What the result would displace now."""
        with self.explaining(), self.operation.storage.caching_stats():
            return removal.replacement(self.placement, self.rehearsed)

    def run_writer(self, draft: Draft) -> None:
        draft.commit_with(self.placement.writer.write(self.native, draft.target, self.placement.step))

    def read_back(self, target: Location) -> list[Checkpoint]:
        """Each copy of the result at its target, staged or published, as its format stores it."""
        placement, writer = self.placement, self.placement.writer
        with collecting():
            if (found := writer.read_back(self.native, target, placement.step)) is not None:
                return [found]
            is_staged = target.destination is not target
            places = [
                step.location for step in placement.own_steps(target) if is_staged or step.number == placement.step
            ]
            if not places or (is_staged and not placement.is_run and target not in places):
                places.append(placement.written_at(target))
            return [parsing.read(each, parsing.as_stored(writer), self.operation).checkpoint for each in places]

    def explaining(self) -> AbstractContextManager[None]:
        return explaining("write", self.placement.target, plugin=str(self.placement.writer))


def _refuse_archive(target: Location, operation: Operation) -> None:
    found = archives.enclosing(Location(target), operation.registry)
    archive = archives.outermost(target if found is None else found[0])
    if archive is not target:
        raise Error(
            f"it would be inside the archive {archive}, and ckport only reads archives",
            remedy="Write somewhere else, and pack the result.",
        )
