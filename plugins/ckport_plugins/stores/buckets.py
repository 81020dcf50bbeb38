"""What S3 and GCS share: directories that are only placeholders, and a permission to list that a reader may lack."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from ckport import Stat, note

from . import unlisted
from .client import Client, Refused
from .filesystem import DIRECTORY, is_stage
from .objects import ObjectStore
from .parts import side_by_side


class BucketStore(ObjectStore):
    """`start` is the path that the user named."""

    PERMISSION: ClassVar[str]  # to list
    CHECKSUM: ClassVar[str]  # the field of `info` that the store computes from an object's bytes
    lists_all = True

    def __init__(self, fs: Any, client: Client, origin: str, start: str) -> None:
        super().__init__(fs, client, origin)
        self.checksums: dict[str, str] = {}  # of the files that were uploaded, as the store should report them
        self._start = start
        self._files: set[str] = set()  # those that have been found
        self._usual: Sequence[str] | None = None
        self._is_writing = False

    def stat(self, path: str) -> Stat | None:
        try:
            stat = super().stat(path)
        except Refused:
            # Without the permission to list, that is also the answer for a directory and for what is not there.
            try:
                if super().list(path):
                    return DIRECTORY
            except Refused:
                self.lists_all = False
                return DIRECTORY if self._known_names(path) else None
            raise
        if stat is not None and not stat.is_dir:
            self._files.add(path)
        return stat

    def list(self, path: str) -> dict[str, bool]:
        try:
            return super().list(path)
        except Refused as error:
            self.lists_all = False
            if path in self._files:
                return {}
            if self._is_writing or not (names := self._known_names(path)):
                error.remedy = (
                    f"That takes the permission {self.PERMISSION}. Without it, a file or an index of shards can be "
                    "read by its exact name, and one that is missing looks like one that may not be read."
                )
                raise
        is_model = bool(self._usual) and path == self._model_directory()
        outcome = "only a model's usual files were looked for" if is_model else "sidecar files may have been missed"
        note(f"{self.url(path)} cannot be listed without {self.PERMISSION}, so {outcome}.", loss=not is_model)
        return names

    def vouches_for(self, path: str) -> bool:
        if path not in self.checksums:
            return False
        reported = self.call("read", path, lambda: self._info(path)).get(self.CHECKSUM, "")
        return bool(reported.strip('"') == self.checksums[path])

    def lock(self, directory: str) -> AbstractContextManager[None]:  # type: ignore[override]
        self._is_writing = True  # a writer must not take what it knows of for all that is there
        return super().lock(directory)

    def remove(self, path: str) -> None:
        if is_stage(path):  # it is a directory, which saves asking
            self._remove(path, True)
        else:
            super().remove(path)

    def remove_if_empty(self, path: str) -> bool:
        if self.list(path):
            return False
        self._remove_directory(path)
        return True

    def _remove(self, path: str, is_dir: bool) -> None:
        if not is_dir:
            self.remove_file(path)
            return
        entries = self.list(path)
        side_by_side(self.remove_file, [f"{path}/{name}" for name, holds_more in entries.items() if not holds_more])
        for name in filter(entries.get, entries):
            self._remove(f"{path}/{name}", True)
        self._remove_directory(path)

    def _remove_directory(self, path: str) -> None:
        """Consoles and TensorFlow mark a directory with an empty object, which would keep a pruned step in sight."""
        if "/" in path:
            self.remove_file(f"{path}/")

    def _known_names(self, directory: str) -> dict[str, bool]:
        if directory == self._model_directory() and self._usual is None:
            weights = self._present(directory, unlisted.WEIGHTS)
            self._usual = weights and [*weights, *self._present(directory, unlisted.COMPANIONS)]
            self._files.update(self._usual)
        below = (file[len(directory) + 1 :] for file in tuple(self._files) if file.startswith(f"{directory}/"))
        return {name.partition("/")[0]: "/" in name for name in below}

    def _model_directory(self) -> str:
        directory, _, name = self._start.rpartition("/")
        return directory if name in unlisted.WEIGHTS else self._start

    def _present(self, directory: str, names: tuple[str, ...]) -> Sequence[str]:
        def is_file(path: str) -> bool:
            try:
                stat = ObjectStore.stat(self, path)
            except Refused:
                return False
            return stat is not None and not stat.is_dir

        paths = [f"{directory}/{name}" for name in names]
        return [path for path, found in zip(paths, side_by_side(is_file, paths), strict=True) if found]
