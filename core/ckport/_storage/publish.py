"""Swapping staged files for old ones, so that a crash at any moment leaves the old checkpoint or the new one.

One entry needs one rename. For several, a journal in the staging directory lets any later run finish the job:

- *By links*, when files are replaced on a local disk. Each name first becomes a link through `current`, which
  points at hard links to the old files. One rename points `current` at the new ones, and the links then give way to
  real files. Any reader, at any moment, sees one whole checkpoint.
- *In order*, everywhere else. The old files are set aside, the commit file first, and the new ones are moved in, the
  commit file last. A reader may find no checkpoint for a moment, but never a mixed one.
"""

import errno
import json
import os
from contextlib import suppress

from .._errors import Error
from .local import exchange
from .location import leads_outside
from .store import Store

_NO_LINKS = (errno.EPERM, errno.EACCES, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV, errno.EMLINK, errno.EINVAL)


class Swap:
    def __init__(self, store: Store, stage: str, base: str) -> None:
        self._store, self._stage, self._base = store, stage, base
        self.is_pending = False

    def run(self, incoming: list[str], outgoing: list[str], *, sync: bool) -> None:
        """Move `incoming` from the stage's `new/` to the base directory, and remove what is only in `outgoing`."""
        if len(incoming) != 1 or outgoing not in ([], incoming) or not self._rename(f"new/{incoming[0]}", incoming[0]):
            self._journalled(incoming, outgoing, sync)
        if sync:
            self._sync_directories(incoming)

    def recover(self) -> None:
        """Finish or undo a swap that its process did not."""
        stat = self._store.stat(f"{self._stage}/journal")
        if stat is None:
            return
        try:
            journal = json.loads(self._store.open(f"{self._stage}/journal", stat).pread(0, stat.size))
            names = [*journal["incoming"], *journal["outgoing"]]
        except (ValueError, KeyError, TypeError):
            return  # it was cut short, so nothing had been moved yet
        if journal.get("inside"):  # it was staged inside the destination, and its names start one level up
            self._base, _, home = self._base.rpartition("/")
            names = [name if name.startswith(f"{home}/") else ".." for name in names]
        if journal.get("version") != 1 or any(map(leads_outside, names)):
            raise Error(f"{self._stage} was not left by this version of ckport. Run that one again, or remove it.")
        self._settle(journal["incoming"], journal["outgoing"])

    def _journalled(self, incoming: list[str], outgoing: list[str], sync: bool) -> None:
        by_links = bool(outgoing) and self._store.is_local and self._link_old(outgoing)
        inside = self._stage.rpartition("/")[0] != self._base.rstrip("/")
        journal = {"version": 1, "inside": inside, "incoming": incoming, "outgoing": outgoing}
        self._write("journal", json.dumps(journal).encode(), sync)
        self.is_pending = True
        try:
            if by_links:
                self._flip(list(dict.fromkeys(incoming + outgoing)))
            else:
                for name in outgoing:
                    self._store.move(f"{self._base}/{name}", f"{self._stage}/aside/{name}")
                self._write("forward", b"", sync)
        except BaseException:
            self._settle(incoming, outgoing)
            raise
        try:
            self._settle(incoming, outgoing)
        finally:
            if self.is_pending:  # past the point of no return, an interruption must not stop it half-way
                self._settle(incoming, outgoing)

    def _settle(self, incoming: list[str], outgoing: list[str]) -> None:
        """Bring the base directory to the side that the stage says has won. Safe to repeat."""
        store, stage = self._store, self._stage
        if store.is_local and os.path.islink(f"{stage}/current"):
            for name in dict.fromkeys(incoming + outgoing):
                self._unlink(name)
            self._sync_directories(incoming)
        else:
            forward = store.stat(f"{stage}/forward") is not None
            side, names = ("new", incoming) if forward else ("aside", outgoing[::-1])
            for name in names:
                if store.stat(f"{stage}/{side}/{name}") is not None:
                    store.move(f"{stage}/{side}/{name}", f"{self._base}/{name}")
        for name in outgoing:
            while (name := name.rpartition("/")[0]) and store.remove_if_empty(f"{self._base}/{name}"):
                pass
        store.remove(f"{stage}/journal")
        self.is_pending = False

    def _link_old(self, names: list[str]) -> bool:
        """Make `current` a view of the old files. False where the file system has no links."""
        try:
            for name in names:
                place, kept = f"{self._base}/{name}", f"{self._stage}/old/{name}"
                os.makedirs(os.path.dirname(kept), exist_ok=True)
                if os.path.islink(place):
                    os.symlink(os.path.realpath(place), kept)
                else:
                    os.link(place, kept)
            os.symlink("old", f"{self._stage}/current")
        except OSError as error:
            if error.errno not in _NO_LINKS and os.name != "nt":
                raise
            return False
        return True

    def _flip(self, names: list[str]) -> None:
        for name in names:
            os.symlink(self._link_text(name), f"{self._stage}/link")
            os.replace(f"{self._stage}/link", f"{self._base}/{name}")
        self._sync_directories(names)
        os.symlink("new", f"{self._stage}/link")
        os.replace(f"{self._stage}/link", f"{self._stage}/current")
        self._store.sync(self._stage)

    def _unlink(self, name: str) -> None:
        """Give a name the real file that its link shows, or remove it if that is none."""
        place, shown = f"{self._base}/{name}", f"current/{name}"
        if os.path.lexists(place) and not (os.path.islink(place) and os.readlink(place) == self._link_text(name)):
            return
        if not os.path.lexists(f"{self._stage}/{shown}"):
            self._store.remove(place)
        elif not self._rename(shown, name):
            os.unlink(place)
            self._rename(shown, name)

    def _link_text(self, name: str) -> str:
        directory = os.path.realpath(os.path.dirname(f"{self._base}/{name}"))
        return os.path.relpath(f"{os.path.realpath(self._stage)}/current/{name}", directory)

    def _rename(self, staged: str, name: str) -> bool:
        """Replace one entry in one step. False if a file and a directory would have to swap, and cannot."""
        source, target = f"{self._stage}/{staged}", f"{self._base}/{name}"
        try:
            self._store.move(source, target)
        except (IsADirectoryError, NotADirectoryError):
            return self._store.is_local and exchange(source, target)
        return True

    def _write(self, name: str, content: bytes, sync: bool) -> None:
        sink = self._store.create(f"{self._stage}/{name}")
        try:
            sink.pwrite(0, content)
        except BaseException:
            sink.abort()
            raise
        sink.close()
        if sync:
            self._store.sync(f"{self._stage}/{name}")
            self._store.sync(self._stage)

    def _sync_directories(self, names: list[str]) -> None:
        for directory in {f"{self._base}/{name}".rpartition("/")[0] or "/" for name in names}:
            with suppress(FileNotFoundError):
                self._store.sync(directory)
