"""A hidden directory beside the destination, where a checkpoint is built and checked before anyone can see it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Self

from .._errors import Error, some
from .._workers import Workers
from .compression import Compressing
from .location import Location, Visit
from .output import Checksums, Output
from .publish import Swap
from .store import STAGING, Sink


def exists_error(names: Iterable[object]) -> Error:
    return Error(f"{some(names)} is there already. Pass --force (overwrite=True) to replace it.")


class Staging:
    """Stages what will lie at `destination` and beside it. Leaving the `with` block removes every trace."""

    def __init__(self, destination: Location, advance: Callable[[int], object] = int) -> None:
        self._destination, self._store = destination, destination._store
        # Inside a directory that exists, for it may be a mount point, or lie in a directory that is not ours.
        home = destination if _is_rooted(destination) else destination.parent
        self._home, self._base = home._path, destination.parent._path
        self._stage = (home / f"{STAGING}{int(time.time())}-{os.urandom(6).hex()}")._path
        self._new = f"{self._stage}/new"
        self._swap = Swap(self._store, self._stage, self._base)
        self._sinks: dict[str, Sink] = {}
        self._renewable: set[str] = set()
        self.superseded: set[str] = set()
        self._exit = ExitStack()
        self.workers = Workers()
        self.checksums = Checksums(self.workers, advance)
        self.target = destination._at(f"{self._new}/{destination.name}", str(destination))
        self.target._visit, self.target._staging = Visit(self._store), self

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            missing = self._destination.parent
            made = []
            while self._store.is_local and not missing.exists():
                made.append(missing._path)
                missing = missing.parent
            undo.callback(lambda: all(map(self._store.remove_if_empty, made)))
            undo.callback(self._clean)
            with self._store.lock(self._home):
                self._sweep()
                undo.enter_context(self._store.claim(self._stage))
            undo.callback(self._clean)  # once while it is claimed, and once in case claiming was interrupted
            self._exit = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    @property
    def names(self) -> list[str]:
        """The files created so far, relative to the destination's directory."""
        return list(self._sinks)

    def create(self, path: str, compress: str | None, replace: bool, instead_of: Location | None) -> Output:
        name = self._relative(path)
        if name in self._sinks:
            raise Error(f"two parts of the checkpoint would both be the file {name}.")
        sink = self._sinks[name] = self._store.create(path)
        if replace:
            self._renewable.add(name)
        if instead_of is not None:
            self.superseded.add(self._relative(instead_of._path))
        return Output(Compressing(sink, compress) if compress else sink, self.checksums)

    def destination(self, path: str) -> Location:
        if path == self.target._path:
            return self._destination._fresh()
        directory = self._destination.parent._fresh()
        return directory if path == self._new else directory / self._relative(path)

    def publish(
        self,
        commit: Location | None,
        old: Callable[[], list[Location]],
        *,
        overwrite: bool,
        sync: bool,
        prune: Iterable[Location] = (),
    ) -> None:
        """Put the staged files in place of those that `old` lists, `commit` last; then remove `prune`, in order."""
        store, base = self._store, self._base
        last = self._relative(commit._path) if commit is not None else self.names[-1]
        prune = list(prune)
        with store.lock(self._home):
            self._sweep()
            replaced = [file._path.removeprefix(base.rstrip("/") + "/") for file in old()]
            entries, taken = self._entries(set(replaced))
            if not overwrite and (blocking := [n for n in (*replaced, *taken) if n not in self._renewable]):
                raise exists_error([self._destination.parent / blocking[0]])
            sync = sync or bool(replaced or taken or prune)
            if sync and store.is_local:
                for name in {*self.names, *_parents(self.names)}:
                    self.workers.submit(store.sync, f"{self._new}/{name}")
                self.workers.wait()
            inside = tuple(f"{name}/" for name in taken)
            outgoing = [name for name in dict.fromkeys(replaced + taken) if not name.startswith(inside)]
            entries.sort(key=lambda name: (last + "/").startswith(name + "/"))
            outgoing.sort(key=lambda name: name != last)
            self._swap.run(entries, outgoing, sync=sync)
            for number, place in enumerate(prune):
                if store.is_local and place.is_dir():  # one rename, so that half a step is never seen
                    store.move(place._path, f"{self._stage}/pruned/{number}")
                else:
                    store.remove(place._path)

    def _entries(self, replaced: set[str]) -> tuple[list[str], list[str]]:
        """What must be moved, where a new directory counts as one entry; and which of those names are taken."""
        store, directories = self._store, _parents(self.names)
        entries: dict[str, None] = {}
        taken: list[str] = []
        merging: set[str] = set()
        for file in self.names:
            parts = file.split("/")
            for name in ("/".join(parts[:depth]) for depth in range(1, len(parts) + 1)):
                if name in merging:
                    continue
                if name in entries:
                    break
                stat = store.stat(f"{self._base}/{name}")
                if name in directories and (stat.is_dir if stat is not None else not store.is_local):
                    merging.add(name)
                    continue
                if stat is not None:
                    taken.append(name)
                    self._refuse_if_foreign(name, replaced)
                entries[name] = None
                break
        return list(entries), taken

    def _refuse_if_foreign(self, name: str, replaced: set[str]) -> None:
        place = self._destination.parent._fresh() / name
        if foreign := [file for file in place.walk() if f"{name}/{file}" not in replaced]:
            raise Error(
                f"{place} is a directory that holds other files ({some(foreign)}), which --force does not remove. "
                "Choose another name."
            )
        if self._home == place._path:
            raise Error(f"{place} is a directory that cannot be replaced by a file. Choose another name.")

    def _relative(self, path: str) -> str:
        if not path.startswith(self._new + "/"):
            raise Error("a plugin creates files only beside or under its target.")
        return path[len(self._new) + 1 :]

    def _sweep(self) -> None:
        """Finish or undo what killed runs left here."""
        for name in self._store.list(self._home):
            stage = f"{self._home}/{name}"
            if name.startswith(STAGING) and stage != self._stage and self._store.is_abandoned(stage):
                Swap(self._store, stage, self._home).recover()
                self._store.remove(stage)

    def _clean(self) -> None:
        self.workers.stop()
        while self._sinks:
            self._sinks.popitem()[1].abort()
        self.target._visit.close()
        if not self._swap.is_pending:  # otherwise the checkpoint depends on this directory until a later run
            for _ in range(2):
                with suppress(OSError, Error):
                    self._store.remove(self._stage)
                    break


def _parents(names: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for name in names:
        while (name := name.rpartition("/")[0]) and name not in found:
            found.add(name)
    return found


def _is_rooted(place: Location) -> bool:
    """Whether `place` is a directory beside which nothing can be staged."""
    if not place._store.is_local:
        return not place.parent._path.strip("/")  # a bucket
    above = place.parent._path
    return place.is_dir() and (os.stat(place._path).st_dev != os.stat(above).st_dev or not os.access(above, os.W_OK))
