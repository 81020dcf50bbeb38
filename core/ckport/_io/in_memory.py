"""Bytes that are in no file, as a `Location` that formats can sniff."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._contract.stores import Stat, Store
from .._ir.data import CHUNK, Data
from .location import Address, Location, located
from .storage import Connection, Storage
from .view import View

_PATH = "/value"


def as_file(content: Data) -> Location:
    """A file that has no name and no neighbours."""
    return located(View(Storage(), Connection(_OneFile(content))), Address(_PATH, _PATH))


class _OneFile(Store):
    stride = CHUNK

    def __init__(self, content: Data) -> None:
        self._content = content

    @classmethod
    def connect(cls, url: str, options: Mapping[str, Any]) -> tuple[Store, str]:
        raise NotImplementedError("it has no URL")

    def url(self, path: str) -> str:
        return path

    def stat(self, path: str) -> Stat | None:
        return Stat(False, self._content.size, "") if path == _PATH else None

    def list(self, path: str) -> dict[str, bool]:
        return {}

    def open(self, path: str, stat: Stat) -> _OneFile:
        return self

    def pread(self, offset: int, size: int) -> bytes:
        return self._content.read(offset, offset + size)

    def close(self) -> None:
        pass
