"""Bytes that are in no file, as a `Location` that formats can sniff."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._contract.stores import Stat, Store
from .._ir.data import Data
from .compression import Inflation
from .location import Address, Location, located
from .members import MemberReader
from .storage import Connection, Storage
from .view import View

_PATH = "/value"


def as_file(content: Data, inflation: Inflation | None = None) -> Location:
    """A file that has no name and no neighbours."""
    return located(View(Storage(), Connection(_OneFile(content), inflation=inflation)), Address(_PATH, "the value"))


class _OneFile(Store):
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

    def open(self, path: str, stat: Stat) -> MemberReader:
        return MemberReader(self._content.size, lambda: self._content)
