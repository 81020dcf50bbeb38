"""What the lock knows of a file, and whether the file is still that."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ckport import Location, Stat

_WORTH_A_TASK = 1 << 20  # bytes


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
        if _key(place, stat) in self._known:
            return self._known[_key(place, stat)]
        return self._remember(place, stat, _sha256(place))

    def take_on_workers(self, places: Iterable[Location]) -> None:
        """From a Dask task: have other workers hash the large files, so that `take` knows them."""
        stats = {place: stat for place in places if (stat := place.store.stat(place.path)) is not None}
        large = {place: stat for place, stat in stats.items() if stat.size >= _WORTH_A_TASK}
        wanted = [place for place, stat in large.items() if _key(place, stat) not in self._known]
        if len(wanted) < 2:
            return
        import distributed

        with distributed.worker_client() as client:
            futures = [client.submit(partial(_sha256, place), pure=False) for place in wanted]
            for place, future in zip(wanted, futures, strict=True):
                with suppress(Exception):  # `take` then reads the file here, and explains any failure
                    self._remember(place, stats[place], future.result())

    def _remember(self, place: Location, stat: Stat, sha256: str) -> Fingerprint:
        found = Fingerprint(sha256, stat.size, stat.version if stat.is_etag else None)
        if place.store.is_local or stat.is_etag:
            self._known[_key(place, stat)] = found
        return found


def _key(place: Location, stat: Stat) -> tuple[str, Stat]:
    return place.store.url(place.path), stat
