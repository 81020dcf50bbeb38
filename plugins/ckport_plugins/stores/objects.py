"""Object stores. Their names only look like paths: there is no directory to make or to remove, and no rename."""

from __future__ import annotations

import re
from typing import Any

from ckport import Registry, Stat

from .client import Client
from .filesystem import RemoteStore


class ObjectStore(RemoteStore):
    def remove_if_empty(self, path: str) -> bool:
        return False

    def _prepare(self, path: str) -> None:
        """Nothing; fsspec's `makedirs` would create a bucket whose name was mistyped."""

    def _forget_listings(self) -> None:
        """Nothing; the cache is switched off."""

    def _move_file(self, source: str, target: str, stat: Stat) -> None:
        self._copy(source, target, stat)
        self.remove_file(source)


def split_login(rest: str) -> tuple[tuple[str, str] | None, str]:
    """The KEY:SECRET@ of a bucket's URL, and the path."""
    login = re.match(r"([^/:@]+):([^@]*)@", rest)
    return ((login[1], login[2]), rest[login.end() :]) if login else (None, rest)


class HubStore(ObjectStore):
    def __init__(self, fs: Any, client: Client, start: str) -> None:
        super().__init__(fs, client, "hf://", read_only=True)
        self._start = start

    @classmethod
    def _reach(
        cls, scheme: str, rest: str, options: dict[str, Any], client: Client, registry: Registry
    ) -> tuple[RemoteStore, str]:
        import fsspec

        # It cannot work without its cache of listings, so each use starts with an empty one.
        fs = fsspec.filesystem(scheme, **{**options, "skip_instance_cache": True})
        return cls(fs, client, rest.rstrip("/")), rest.rstrip("/")

    def stat(self, path: str) -> Stat | None:
        return None if self._is_owner(path) else super().stat(path)

    def list(self, path: str) -> dict[str, bool]:
        return {} if self._is_owner(path) else super().list(path)

    def _is_owner(self, path: str) -> bool:
        """Whether a path lies above the repository, where the client would complain of a name that nobody typed."""
        parts = self._start.split("/")
        repository = "/".join(parts[: 3 if parts[0] in ("datasets", "spaces", "buckets") else 2])
        return not path or repository.startswith(f"{path}/")


class MemoryStore(ObjectStore):
    @classmethod
    def _reach(
        cls, scheme: str, rest: str, options: dict[str, Any], client: Client, registry: Registry
    ) -> tuple[RemoteStore, str]:
        import fsspec

        return cls(fsspec.filesystem(scheme), client, "memory://", "/"), f"/{rest.strip('/')}"
