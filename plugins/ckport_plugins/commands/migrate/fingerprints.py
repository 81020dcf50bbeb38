"""What the lock knows of a file, and whether the file is still that."""

import hashlib
from typing import NamedTuple

from ckport import Location, Stat


class Fingerprint(NamedTuple):
    sha256: str
    size: int
    etag: str | None = None  # of a remote file, where its store has them


def _sha256(place: Location) -> str:
    digest = hashlib.sha256()
    for chunk in Location(place).data().chunks():
        digest.update(chunk)
    return digest.hexdigest()


class Fingerprints:
    """Takes fingerprints, and remembers them for one run, in which a thousand jobs may share a template."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, Stat], Fingerprint] = {}

    def take(self, place: Location, recorded: Fingerprint | None = None) -> Fingerprint | None:
        """None if there is no such file. It is not read if its size and ETag tell whether it is still `recorded`."""
        stat = place.store.stat(place.path)
        if stat is None or stat.is_dir:
            return None
        etag = stat.version if stat.is_etag else None
        if recorded is not None and etag is not None and (recorded.size, recorded.etag) == (stat.size, etag):
            return recorded
        if recorded is not None and recorded.size != stat.size:
            return Fingerprint("", stat.size)
        key = place.store.url(place.path), stat
        if key in self._known:
            return self._known[key]
        found = Fingerprint(_sha256(place), stat.size, etag)
        if place.store.is_local or etag is not None:
            self._known[key] = found
        return found
