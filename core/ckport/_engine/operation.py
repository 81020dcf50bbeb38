"""The state of one call, in one place."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from .._contract.bound import BoundFormat
from .._contract.entries import FormatEntry
from .._contract.registry import Registry
from .._io.archives import entered, outermost
from .._io.location import Location, Place, located
from .._io.scheduler import MEMORY
from .._io.storage import Storage
from .._io.view import View
from .._ir.checkpoint import Checkpoint
from .._ir.errors import Error, explaining
from .._ir.notes import Notes, noting
from .inputs import Opened


@dataclass(kw_only=True)
class Operation:
    registry: Registry
    notes: Notes
    resolve: Callable[[str], str] | None = None  # the path that a name in a spec stands for
    fall_back: bool = True  # to an older step, if the newest is damaged
    memory: int = MEMORY
    storage: Storage = field(default_factory=Storage)
    context: object = None  # the view of this that plugins are given

    # What has been read so far
    source: Location | None = None  # as the user named it
    source_format: str | None = None
    opened: list[Opened] = field(default_factory=list)  # the source's checkpoint first
    files: list[Location] = field(default_factory=list)  # that specs name
    like: Checkpoint | None = None
    following: tuple[str | None, ...] = ()  # the names of the transforms that are still to be applied

    def locate(self, place: Place, *, is_input: bool = True) -> Location:
        """The place, to be reached through this operation. An input may borrow the source's storage options."""
        if not isinstance(place, Location):
            place = self._parse(place, self.source if is_input else None)
        return located(View(self.storage, place.view.connection), place.address)

    def locate_file(self, place: Place) -> Location:
        """A file that a spec names."""
        file = entered(self.locate(place), self.registry)
        if not file.is_file():
            raise Error("there is no such file.").at(file, "read")
        self.files.append(file)
        return file

    def bind(self, entry: FormatEntry, options: Mapping[str, Any] | None = None) -> BoundFormat:
        return BoundFormat(entry, self.context, options or {})

    def check_unchanged(self) -> None:
        for place in (*(opened.location for opened in self.opened), *self.files):
            outermost(place).view.check_unchanged()

    @contextmanager
    def running(self) -> Iterator[Operation]:
        """Take the notes that are made inside, and release the files afterwards."""
        try:
            with noting(self.notes):
                yield self
        finally:
            self.storage.close()

    def _parse(self, place: object, near: Location | None) -> Location:
        if not isinstance(place, str | os.PathLike):
            raise Error(f"a {type(place).__name__} is neither a path nor a URL.")
        text = os.fspath(place) if self.resolve is None else self.resolve(os.fspath(place))
        lender = None if near is None else near.view.connection
        options = lender.options if lender is not None and lender.lends_options_to(text) else None
        with explaining("reach", f"{text.partition('://')[0]}://" if "://" in text else repr(text)):
            return Location(text, options, registry=self.registry)
