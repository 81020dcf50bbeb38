"""Swapping staged files for old ones, so that a crash at any moment leaves the old checkpoint or the new one.

One entry needs one rename, and so does a whole directory where the system can exchange two names. For several, a
journal in the staging directory lets any later run finish the job:

- *By links*, when files are replaced on a local disk. Each name first becomes a link through `current`, which
  points at hard links to the old files. One rename points `current` at the new ones, and the links then give way to
  real files. Any reader, at any moment, sees one whole checkpoint.
- *In order*, everywhere else. The old files are set aside, the commit file first, and the new ones are moved in, the
  commit file last. A reader may find no checkpoint for a moment, but never a mixed one.
"""

import errno
import json
import os
from collections.abc import Collection
from contextlib import suppress

from .._contract.stores import Store
from .._ir.errors import Error
from .local import UNSUPPORTED, LocalStore, exchange, links_under, real_name
from .location import leads_outside

_NO_LINKS = (errno.EPERM, errno.EACCES, errno.EXDEV, errno.EMLINK, *UNSUPPORTED)
_MOVES_AT_ONCE = 8  # on a remote store, where each is several requests


class Swap:
    def __init__(self, store: Store, stage: str, base: str) -> None:
        self._store, self._stage, self._base = store, stage, base
        self.is_pending = False

    def run(self, incoming: list[str], outgoing: list[str], *, sync: bool) -> None:
        """Move `incoming` from the stage's `new/` to the base directory, and remove what is only in `outgoing`."""
        is_one = len(incoming) == 1 and (not outgoing or (outgoing == incoming and self._is_same_kind(incoming[0])))
        if not is_one or not self._rename(f"new/{incoming[0]}", incoming[0]):
            self._journalled(incoming, outgoing, sync)
        if sync:
            self._sync_directories(incoming)

    def exchange(self, name: str, *, sync: bool) -> bool:
        """Swap a whole directory for the staged one. False where the system cannot."""
        if not exchange(f"{self._stage}/new/{name}", f"{self._base}/{name}"):
            return False
        if sync:
            self._sync_directories([name])
        return True

    def recover(self) -> bool:
        """Finish or undo a swap that its process did not. False if the stage still holds someone's only copy."""
        stat = self._store.stat(f"{self._stage}/journal")
        if stat is None:
            return True
        file = self._store.open(f"{self._stage}/journal", stat)
        try:
            journal = json.loads(file.pread(0, stat.size))
            names = [*journal["incoming"], *journal["outgoing"]]
        except (ValueError, KeyError, TypeError):
            return True  # it was cut short, so nothing had been moved yet
        if journal.get("inside"):  # it was staged inside the destination, and its names start one level up
            self._base, _, home = self._base.rpartition("/")
            names = [name if name.startswith(f"{home}/") else ".." for name in names]
        if journal.get("version") != 1 or any(map(leads_outside, names)):
            raise Error(
                f"{self._stage} was not left by this version of ckport", remedy="Run that one again, or remove it."
            )
        if not self._store.is_local or not os.path.islink(f"{self._stage}/current"):
            self._settle(journal["incoming"], journal["outgoing"])
            return True
        copied = self._fill_copies(names)
        gone = {name for name in names if not os.path.lexists(f"{self._base}/{name}")}
        if any(self._is_only_copy(name) for name in gone - copied):
            for name in set(names) - gone:
                self._unlink(name)
            return False
        self._settle(journal["incoming"], journal["outgoing"], gone)
        return True

    def _fill_copies(self, names: list[str]) -> set[str]:
        """Give real files to the links into the stage that the user has since moved or copied. Returns their names.

        The links are relative, so any that still works lies under the stage's directory, as deep as it was.
        """
        current, filled = f"{os.path.realpath(self._stage)}/current/", set()
        home = os.path.dirname(os.path.realpath(self._stage))
        own = {real_name(f"{self._base}/{name}") for name in names}
        for link in links_under(home, max(name.count("/") for name in names)):
            shown = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
            if shown.startswith(current) and link not in own:
                _replace_by_content(link, shown, f"{self._stage}/copy")
                filled.add(shown.removeprefix(current))
        return filled

    def _is_only_copy(self, name: str) -> bool:
        shown = f"{self._stage}/current/{name}"
        return os.path.isdir(shown) or (os.path.exists(shown) and os.stat(shown).st_nlink == 1)

    def _is_same_kind(self, name: str) -> bool:
        """A disk refuses to move a file over a directory, but an object store would keep both."""
        if self._store.is_local:
            return True
        new, old = self._store.stat(f"{self._stage}/new/{name}"), self._store.stat(f"{self._base}/{name}")
        return new is None or old is None or new.is_dir == old.is_dir

    def _is_linked(self, name: str) -> bool:
        place = f"{self._base}/{name}"
        return os.path.islink(place) and os.readlink(place) == self._link_text(name)

    def _journalled(self, incoming: list[str], outgoing: list[str], sync: bool) -> None:
        by_links = bool(outgoing) and self._store.is_local and os.name == "posix" and self._link_old(outgoing)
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
            if self._store.is_local:
                self._settle(incoming, outgoing)
            else:
                self._move_in(incoming)
                self._finish(outgoing)
        finally:
            if self.is_pending:  # past the point of no return, an interruption must not stop it half-way
                self._settle(incoming, outgoing)

    def _move_in(self, names: list[str]) -> None:
        """All but the commit file side by side, and then that."""
        from concurrent.futures import ThreadPoolExecutor

        def move(name: str) -> None:
            self._store.move(f"{self._stage}/new/{name}", f"{self._base}/{name}")

        pool = ThreadPoolExecutor(_MOVES_AT_ONCE, "ckport-publish")
        try:
            list(pool.map(move, names[:-1]))
        finally:
            pool.shutdown(cancel_futures=True)
        for name in names[-1:]:
            move(name)

    def _settle(self, incoming: list[str], outgoing: list[str], gone: Collection[str] = ()) -> None:
        """Bring the base directory to the side that the stage says has won, but for what is `gone`. Safe to repeat."""
        store, stage = self._store, self._stage
        if store.is_local and os.path.islink(f"{stage}/current"):
            for name in dict.fromkeys(incoming + outgoing):
                if name not in gone:
                    self._unlink(name)
            self._sync_directories(incoming)
        else:
            forward = store.stat(f"{stage}/forward") is not None
            side, names = ("new", incoming) if forward else ("aside", outgoing[::-1])
            for name in names:
                if store.stat(f"{stage}/{side}/{name}") is not None:
                    store.move(f"{stage}/{side}/{name}", f"{self._base}/{name}")
        self._finish(outgoing)

    def _finish(self, outgoing: list[str]) -> None:
        for name in dict.fromkeys(name.rpartition("/")[0] for name in outgoing):
            while name and self._store.remove_if_empty(f"{self._base}/{name}"):
                name = name.rpartition("/")[0]
        self._store.remove(f"{self._stage}/journal")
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
            if error.errno not in _NO_LINKS:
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
        if os.path.lexists(place) and not self._is_linked(name):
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
        except PermissionError:
            if os.name != "nt" or os.path.isdir(source) == os.path.isdir(target):
                raise
            return False  # Windows' word for the same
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


def _replace_by_content(link: str, shown: str, scratch: str) -> None:
    """Put hard links to what a link shows in its place, or remove it if it shows nothing."""
    import shutil

    LocalStore().remove(scratch)
    if os.path.isdir(shown):
        shutil.copytree(shown, scratch, copy_function=os.link)
        os.unlink(link)  # a directory cannot be renamed over it
        os.rename(scratch, link)
    elif os.path.exists(shown):
        os.link(shown, scratch, follow_symlinks=False)
        os.replace(scratch, link)
    else:
        os.unlink(link)
