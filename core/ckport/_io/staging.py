"""A hidden directory beside the destination, where a checkpoint is built and checked before anyone can see it."""

from __future__ import annotations

import os
import stat as modes
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import reduce
from operator import and_
from typing import Self

from .._contract.stores import Store, StoreWriter
from .._ir.errors import Error
from .._ir.notes import note
from .._ir.tensor import Tensor
from .draft import Draft
from .location import Location
from .output import Advance, Checksums, Output, ignore_progress
from .publish import Swap
from .scheduler import Scheduler
from .stages import find_stages, indexed


class Staging(Draft):
    """Stages what will lie at `destination` and beside it. Leaving the `with` block removes every trace."""

    def __init__(self, destination: Location, scheduler: Scheduler, advance: Advance = ignore_progress) -> None:
        # Inside a directory that exists, for it may be a mount point, or lie in a directory that is not ours.
        home = destination if _is_rooted(destination) else destination.parent
        self._home, self._base = home.path.rstrip("/"), destination.parent.path.rstrip("/")
        self._stage = f"{self._home}/{Store.HIDDEN}{int(time.time())}-{os.urandom(6).hex()}"
        super().__init__(destination, f"{self._stage}/new")
        self._swap = Swap(self.store, self._stage, self._base)
        self._sinks: list[StoreWriter] = []
        self._exit = ExitStack()
        self._scheduler = scheduler
        self.checksums = Checksums(scheduler, advance)

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            missing = self._destination.parent
            made = []
            while self.store.is_local and not missing.exists():
                made.append(missing.path)
                missing = missing.parent
            undo.callback(lambda: all(map(self.store.remove_if_empty, made)))
            with self.locked():
                undo.enter_context(indexed(self.store, self._stage))
                undo.callback(self._clean)
                undo.enter_context(self.store.claim(self._stage))
            undo.callback(self._clean)  # once while it is claimed, and once in case claiming was interrupted
            self._exit = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out of the directory, after finishing or undoing what killed ones left there."""
        with self.store.lock(self._home or "/"):
            for name in find_stages(self.store, self._home or "/"):
                stage = f"{self._home}/{name}"
                if stage != self._stage and self.store.is_abandoned(stage):
                    self._sweep(stage)
            yield

    def fill(self, tensors: Iterable[Tensor], write: Callable[[Draft], None]) -> None:
        """Run a writer of these tensors, and wait until its files are complete."""
        self._scheduler.add(tensors)
        write(self)
        self._scheduler.finish()

    def take_over(self, other: Staging) -> None:
        """Move the files of another result for the same directory here, so that both are published in one swap."""
        for name in other.created.names:
            self.store.move(f"{other.target.parent.path}/{name}", f"{self._root}/{name}")
            self.created.names.pop(name, None)
            self.created.names[name] = None
        self.created.renewed |= other.created.renewed

    def publish(self, outgoing: list[str], *, sync: bool) -> None:
        """Put the staged files in place, and remove `outgoing`. Call it inside `locked`."""
        store, names = self.store, list(self.created.names)
        if self._home != self._base and self._destination.name in outgoing:
            raise Error(
                f"{self._destination} is a directory that cannot be replaced by a file", remedy="Choose another name."
            )
        if outgoing and store.is_local:
            self._keep_modes(outgoing)
        if sync and store.is_local:
            for name in {*names, *_parents(names)}:
                self._scheduler.submit(store.sync, f"{self._root}/{name}")
            self._scheduler.wait()
        if not (outgoing and self._exchange(outgoing, sync)):
            position = {name: index for index, name in enumerate(names)}
            commit_first = sorted(outgoing, key=lambda name: -position.get(name, -1))
            self._swap.run(self._entries(set(outgoing)), commit_first, sync=sync)

    def discard(self, place: Location) -> None:
        """Remove a file, a link or a directory. A directory is first hidden by one rename, so half is never seen."""
        path = place.path
        if not self.store.is_local or os.path.islink(path) or not place.is_dir():
            self.store.remove(path)
            return
        for directory, _, _ in os.walk(path):
            if not os.access(directory, os.W_OK | os.X_OK):
                raise Error(f"{directory} is read-only")
        hidden = f"{self._stage}/pruned-{os.urandom(4).hex()}"
        self.store.move(path, hidden)
        try:
            self.store.remove(hidden)
        except OSError as error:
            raise Error(f"{error.strerror}; what is left of it is in {hidden}") from error

    def _open(self, name: str, compress: str | None) -> Output:
        path = f"{self._root}/{name}"
        self._sinks.append(sink := self.store.upload(path, self._scheduler.in_background))
        return Output(sink, self.checksums, compress, (self.store, path))

    def _entries(self, outgoing: set[str]) -> list[str]:
        """What must be moved, in order. On a disk, a new directory counts as one entry."""
        stays: dict[str, bool] = {}
        entries: dict[str, None] = {}
        for file in self.created.names:
            entry = file
            for directory in _above(file):
                if directory not in stays:
                    stays[directory] = directory not in outgoing and self._is_directory(directory)
                if not stays[directory]:
                    entry = directory
                    break
            entries.pop(entry, None)  # a directory goes when its last file would
            entries[entry] = None
        return list(entries)

    def _is_directory(self, name: str) -> bool:
        return not self.store.is_local or os.path.isdir(f"{self._base}/{name}")

    def _exchange(self, outgoing: list[str], sync: bool) -> bool:
        """Swap a directory that holds nothing but the old checkpoint for the new one, in one step."""
        name, old = self._destination.name, self._destination.path
        names = [*self.created.names, *outgoing]
        if not self.store.is_local or self._home != self._base or not all(n.startswith(f"{name}/") for n in names):
            return False
        if os.path.islink(old) or _holds_working_directory(old):
            return False
        going = {f"{self._base}/{each}" for each in (*outgoing, *_parents(outgoing))}
        for directory, inner, files in os.walk(old):
            if any(f"{directory}/{each}" not in going for each in (*inner, *files)):
                return False
        for directory in _parents(self.created.names):
            with suppress(FileNotFoundError, NotADirectoryError):
                _set_mode(f"{self._root}/{directory}", modes.S_IMODE(os.stat(f"{self._base}/{directory}/").st_mode))
        return self._swap.exchange(name, sync=sync)

    def _keep_modes(self, outgoing: list[str]) -> None:
        """A file gets the mode of the one that it replaces. One with a new name gets what all of those allowed."""
        old = {}
        for name in outgoing:
            if os.path.isfile(path := f"{self._base}/{name}"):
                old[name] = modes.S_IMODE(os.stat(path).st_mode)
        replaced = [mode for name, mode in old.items() if name not in self.created.renewed]
        for name in self.created.names:
            if name in old or replaced:
                _set_mode(f"{self._root}/{name}", old[name] if name in old else reduce(and_, replaced))

    def _sweep(self, stage: str) -> None:
        if not Swap(self.store, stage, self._home).recover():
            note(f"{stage} was kept, since it holds files whose links were moved or removed after a write was killed.")
            return
        try:
            self.store.remove(stage)
        except OSError as error:
            note(f"{stage} is left from an earlier write, and could not be removed: {error.strerror}.")

    def _clean(self) -> None:
        self._scheduler.stop()
        while self._sinks:
            self._sinks.pop().abort()
        for file in self.files.values():
            file.close()
        if not self._swap.is_pending:  # otherwise the checkpoint depends on this directory until a later run
            for _ in range(2):
                with suppress(OSError, Error):
                    self.store.remove(self._stage)
                    break


def _above(name: str) -> Iterator[str]:
    """The directories that lead to a relative name, outermost first."""
    parts = name.split("/")
    return ("/".join(parts[:depth]) for depth in range(1, len(parts)))


def _parents(names: Iterable[str]) -> set[str]:
    return {directory for name in names for directory in _above(name)}


def _set_mode(path: str, mode: int) -> None:
    if os.name != "nt":  # where the one mode is read-only, which would stop the file from being synced and moved
        with suppress(OSError):  # a disk without modes
            os.chmod(path, mode)


def _holds_working_directory(directory: str) -> bool:
    """A shell that is in a directory would be left in the old one."""
    with suppress(FileNotFoundError):
        return f"{os.getcwd()}/".startswith(f"{os.path.realpath(directory)}/")
    return False


def _is_rooted(place: Location) -> bool:
    """Whether `place` is a directory beside which nothing can be staged."""
    if not place.store.is_local:
        return not place.parent.path.strip("/") and (place.is_dir() or not place.path.startswith("/"))  # a bucket
    above = place.parent.path
    return place.is_dir() and (os.stat(place.path).st_dev != os.stat(above).st_dev or not os.access(above, os.W_OK))
