"""A conversion that can be looked at before it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from .._contract.registry import Registry
from .._contract.specs import split_spec
from .._io.archives import outermost, types_around
from .._io.location import Location, Place
from .._io.scheduler import Scheduler
from .._io.staging import Staging
from .._ir.checkpoint import Checkpoint
from .._ir.errors import Error, explaining
from .._ir.notes import Spelling, argument, as_keyword, noting
from . import live, transforming
from .inputs import Choice, Opened
from .progress import Progress, show_no_progress
from .reading import sniffing
from .report import Report
from .request import Request
from .transforming import Transform
from .writing import verifying, writing
from .writing.choosing import choose_format
from .writing.plan import Destination, Plan
from .writing.writing import Policy


@dataclass(frozen=True, kw_only=True)
class Input:
    """A checkpoint or a plain file that a conversion reads."""

    location: Location
    format: str | None = None  # None for a plain file
    step: int | float | None = None
    files: tuple[Location, ...] = ()  # all that it is made of, or that has been read for it so far
    companions: tuple[Location, ...] = ()


class Conversion:
    """What `convert` does, for a tool that first asks what would be read and what is there. Use it in a `with` block.

    The source is opened when a method first needs it. `as_step` makes `dst` a run directory. `resolve` gives the path
    for each name that is not a `Location`. `spelling(name, value)` writes an argument as the tool's user would.
    """

    def __init__(
        self,
        src: Any,
        dst: Place | None = None,
        *,
        transforms: Iterable[str | Transform] = (),
        src_format: str | None = None,
        dst_format: str | None = None,
        step: Choice = None,
        like: Any = None,
        registry: Registry | None = None,
        memory: int | str | None = None,
        as_step: bool = False,
        fall_back: bool = True,
        resolve: Callable[[str], str] | None = None,
        spelling: Spelling = as_keyword,
    ) -> None:
        self._request = Request(
            src=src,
            format=src_format,
            step=step,
            transforms=transforming.as_list(transforms),
            like=like,
            registry=registry,
            resolve=resolve,
            fall_back=fall_back,
            memory=memory,
            spelling=spelling,
        )
        self._dst, self._dst_format, self._as_step = dst, dst_format, as_step
        self._operation = self._request.start(collects_notes=True)

    @property
    def notes(self) -> tuple[str, ...]:
        """Those that have been made so far."""
        return self._operation.notes.texts

    def check(self) -> Mapping[str, Any]:
        """Refuse a mistake in any spec, or a missing template, without opening a checkpoint. Gives `dst`'s options."""
        request, operation = self._request, self._operation
        with self._noting():
            if not live.is_tree(request.src):
                request.source(operation)
            for spec in request.transforms:
                if isinstance(spec, str):
                    transforming.check(spec, operation.registry)
            if live.is_place(request.like):
                template = operation.locate(request.like)
                if not sniffing.whole_of(template, operation.registry.formats.values(), operation).exists():
                    raise Error(f"{argument('like')} names {template}, which does not exist.")
            if self._dst is None:
                return {}
            with explaining("write", target := operation.locate(self._dst, is_input=False)):
                return choose_format(Checkpoint({}), target, self._dst_format, operation).options

    def inputs(self) -> list[Input]:
        """The source first, and then all that its transforms, its template and its formats' options have opened."""
        with self._noting():
            _ = self._result
            plain = [Input(location=file, files=(file,)) for file in map(outermost, self._operation.files)]
            return [*map(_as_input, self._operation.opened), *plain]

    def plugins(self) -> set[str]:
        """The distributions and files whose formats, archives and transforms have a part in the result."""
        registry, writer = self._operation.registry, self._planned().placement.writer
        names = [split_spec(spec)[0] or "" for spec in self._request.transforms if isinstance(spec, str)]
        used = [*(registry.transforms[name] for name in names), *(each.format.entry for each in self._operation.opened)]
        archives = [kind for each in self._operation.opened for kind in types_around(each.location)]
        # Any file may hold a pickled type.
        return {entry.origin for entry in (*used, *archives, writer.entry, *registry.pickle_types.values())}

    def target(self) -> Location:
        """Where the result goes: `dst`, or a step in it."""
        return Location(self._planned().placement.target)

    def existing(self) -> list[Location]:
        """The files that the result would replace, without those that each save renews."""
        plan = self._planned()
        with self._noting():
            names = [name for name in plan.replacement().files if name not in plan.rehearsed.renewed]
        return [self.target().parent / name for name in names]

    def is_written(self) -> bool:
        """Whether the destination has the result's paths, values, dtypes, shapes, bits and attributes already."""
        plan, memory = self._planned(), self._operation.memory
        with self._noting():
            try:
                copies = plan.read_back(self.target())
                is_same = all(
                    verifying.is_same(plan.native, each, plan.placement.writer.holds, memory) for each in copies
                )
            except Error:
                return False
            self._operation.check_unchanged()
        return is_same

    def recover(self) -> None:
        """Finish or undo what a killed write left at the destination, as any write first does."""
        with self._noting(), self._planned().explaining(), Staging(self.target(), Scheduler()):
            pass

    def run(
        self,
        *,
        overwrite: bool = False,
        verify: bool = True,
        strict: bool = False,
        dry_run: bool = False,
        sync: bool = False,
        scheduler: str | None = None,
        progress: Progress = show_no_progress,
    ) -> Report:
        """Write the result. `sync` makes it survive a power cut even if it replaces nothing.

        `progress(phase, total)` returns a function, which is told each count of bytes that is done.
        """
        policy = Policy(
            overwrite=overwrite,
            verify=verify,
            strict=strict,
            dry_run=dry_run,
            sync=sync,
            cluster=scheduler,
            progress=progress,
        )
        if self._request.step == "all" and not live.is_tree(self._request.src):
            from .writing.every_step import convert_every_step

            return convert_every_step(self._request, self._destination, policy)
        with self._noting():
            return writing.carry_out(self._plan, policy)

    @property
    def _destination(self) -> Destination:
        if self._dst is None:
            raise Error("the conversion has no destination.")
        return Destination(self._dst, self._dst_format, self._as_step)

    @cached_property
    def _result(self) -> tuple[Checkpoint, Checkpoint]:
        return self._request.open(self._operation)

    @cached_property
    def _plan(self) -> Plan:
        return Plan.to_convert(*self._result, self._destination, self._operation)

    def _planned(self) -> Plan:
        with self._noting():
            return self._plan

    def _noting(self) -> AbstractContextManager[object]:
        return noting(self._operation.notes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._operation.storage.close()


def _as_input(opened: Opened) -> Input:
    metadata, place = opened.checkpoint.metadata, opened.location
    if (archive := outermost(place)) is not place:
        return Input(location=archive, format=opened.format.name, step=metadata.step, files=(archive,))
    companions = tuple(file for name in metadata.companions if (file := opened.directory / name).is_file())
    files = [*opened.files(), *([place] if place.is_file() else []), *opened.files_read()]
    own = tuple(file for file in dict.fromkeys(files) if file not in companions)
    return Input(location=place, format=opened.format.name, step=metadata.step, files=own, companions=companions)
