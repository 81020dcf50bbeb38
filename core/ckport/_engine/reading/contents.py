"""What an archive stands for: the one checkpoint or run in it, or else all of them, each under its name."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator
from typing import Protocol

from ..._contract.entries import ArchiveEntry
from ..._io import archives
from ..._io.archives import ArchiveStore
from ..._io.location import Location
from ..._ir.checkpoint import Checkpoint, Metadata
from ..._ir.errors import Error, explaining
from ..._ir.limits import check_limit
from ..._ir.notes import collecting, note
from ..._ir.paths import Path
from ..._ir.text import some
from ..inputs import Opened, Run
from ..operation import Operation
from . import diagnosing, sniffing
from .nesting import grafted, reason
from .series import all_series


class Finder(Protocol):
    """What a source's format and options make of a place."""

    def is_known(self, place: Location) -> bool: ...

    def run_at(self, place: Location) -> Run | None: ...

    def whole_of(self, place: Location) -> Location: ...


class Contents:
    """The `places` of the checkpoints and runs in an archive, and in the archives inside it."""

    def __init__(self, file: Location, kind: ArchiveEntry, finder: Finder, operation: Operation) -> None:
        self._kind, self._finder, self._operation = kind, finder, operation
        self._mounted: dict[str, Location] = {}  # the top directory of each archive, by its path
        self._parts: dict[str, Location] = {}  # the checkpoint that each shard or side file belongs to
        self._top = self._mount(file, kind)
        found = {place.path: place for place in self._search_archive(self._top)}
        # A clone's .git has a second copy of each large file.
        visible = [place for place in found.values() if "/." not in f"/{self._name(place.path)}"]
        self.places = visible or list(found.values())

    def open(self, open_one: Callable[[Location], Opened]) -> Opened:
        if not self.places:
            raise self._nothing()
        opened = []
        for place in self.places:
            with explaining("read", place):
                opened.append(open_one(place))
        self._note_rest(opened)
        return opened[0] if len(opened) == 1 else self._joined(opened)

    def _mount(self, file: Location, kind: ArchiveEntry) -> Location:
        top = self._mounted[file.path] = archives.mount(Location(file), kind)
        return top

    def _opens(self, place: Location) -> bool:
        with explaining("read", place):
            return self._finder.is_known(place) or self._is_run(place)

    def _is_run(self, place: Location) -> bool:
        """One numbered name, as in actor_1.pt, does not hide the other checkpoints beside it."""
        try:
            run = self._finder.run_at(place)
        except Error:
            numbered = all_series(place, self._operation)
            if len(numbered) > 1 and all(len(each.steps) == 1 for each in numbered):
                return False
            raise
        if run is None or run.series is None or run.series.is_named_as_steps or len(run.series.steps) > 1:
            return run is not None
        return sum(self._finder.is_known(Location(place) / name) for name in place.names()) == 1

    def _search_archive(self, top: Location) -> Iterator[Location]:
        # A lone directory is what was packed, even if a format would take the top for one that has it as a part.
        match list(top.entries().items()):
            case [(name, True)] if self._opens(top / name) and self._finder.run_at(top) is None:
                yield Location(top / name)
            case _:
                yield from self._search(top)

    def _search(self, directory: Location) -> Iterator[Location]:
        check_limit("depth", self._name(directory.path).count("/"), "levels of directories and archives")
        if self._opens(Location(directory)):
            yield Location(directory)
            return
        store = _store(directory)
        for name, is_dir in directory.entries().items():
            place = Location(directory) / name
            own_name = store.name_of(place.path)
            # A directory is searched where it really is. A file goes by its links, as a blob in a cache does.
            if is_dir and own_name not in store.listing.links:
                yield from self._search(place)
            elif not is_dir and own_name not in store.listing.linked:
                yield from self._search_file(place)

    def _search_file(self, file: Location) -> Iterator[Location]:
        with explaining("read", file):
            whole = self._finder.whole_of(file)
            if self._opens(whole):
                self._parts[file.path] = whole
                yield Location(whole)
            elif (kind := archives.kind_of(file, self._operation.registry)) is not None:
                yield from self._search_archive(self._mount(file, kind))

    def _name(self, path: str) -> str:
        return path[len(self._top.path) + 1 :]

    def _nothing(self) -> Error:
        files = _store(self._top).files()
        if dangling := [name for name, real in files.items() if real is None]:
            return Error(
                f"it has no checkpoint, but links to files that it does not hold: {some(dangling)}",
                remedy="Pack it again with the links followed, as `tar -h` does.",
            )
        # What should have been the weights may be a pointer, an error page, or in a format that is not read.
        formats = self._operation.registry.formats.values()
        members = [file for name in files if (file := self._top / name).is_file()]
        likeliest = sorted(members, key=lambda it: (any(each.has_suffix(it.name) for each in formats), it.data().size))
        return Error(
            f"it is a {self._kind.name} archive with no checkpoint in it",
            [f"{file}: {reason(diagnosing.unknown(file, self._operation))}" for file in likeliest[-1:]],
            remedy=f"It holds {some(files, 5) or 'nothing'}.",
        )

    def _note_rest(self, opened: list[Opened]) -> None:
        """Account for the members that are no part of what was opened."""
        used = {place.path for each in opened for place in _extent(each)}
        used.update(path for each in opened for path in each.location.view.files)
        used.update(path for path, whole in self._parts.items() if whole.path in used)
        rest = [file for top in self._mounted.values() for file in self._unused(top, used)]
        if not rest:
            return
        runs = {place.path for place, each in zip(self.places, opened, strict=True) if each.run is not None}
        with collecting():  # a run's logs are no loss, in an archive as in a directory
            is_loss = any(not _is_under(it.path, runs) or sniffing.is_checkpoint(it, self._operation) for it in rest)
        names = [self._name(file.path) for file in rest]
        note(f"Other members of {self._top} were left out: {some(names, 8)}.", loss=is_loss)

    def _unused(self, top: Location, used: set[str]) -> Iterator[Location]:
        files = _store(top).files()
        taken = {real for name, real in files.items() if _is_under(f"{top.path}/{name}", used)}
        directories = _store(top).listing.directories
        for name, real in files.items():
            is_searched = real in directories or f"{top.path}/{name}" in self._mounted
            if real not in taken and not is_searched:
                yield Location(top) / name

    def _joined(self, opened: list[Opened]) -> Opened:
        names = [f"/{self._name(place.path)}" for place in self.places]
        shared = posixpath.commonpath([posixpath.dirname(name) for name in names])
        paths: list[Path] = [tuple(name.removeprefix(shared).lstrip("/").split("/")) for name in names]
        branches = {path: each.checkpoint for path, each in zip(paths, opened, strict=True)}
        for place, each in zip(self.places, opened, strict=True):
            if each.run is not None:
                note(f"Of the run {place}, {each.location} was opened.")
        formats = " and ".join(dict.fromkeys(each.format.name for each in opened))
        metadata = Metadata(source=self._top, format=self._kind.name, details={"holding": formats})
        placeholders = Checkpoint(dict.fromkeys(branches), metadata=metadata)
        return Opened(grafted(placeholders, branches), opened[0].format, self._top)


def _store(place: Location) -> ArchiveStore:
    assert isinstance(place.store, ArchiveStore)
    return place.store


def _extent(opened: Opened) -> Iterator[Location]:
    """The files and directories of a checkpoint, and those of the other steps of its run."""
    yield opened.location
    yield from (opened.directory / name for name in opened.checkpoint.metadata.companions)
    for step in () if opened.run is None else (*opened.run.steps, *opened.run.unfinished):
        yield from (step.location, *step.files)


def _is_under(path: str, places: set[str]) -> bool:
    while path and path not in places:
        path = path.rpartition("/")[0]
    return bool(path)
