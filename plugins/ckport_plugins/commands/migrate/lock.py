"""`ckport.lock`: sorted JSON that says what each result was made from, and what it is."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from ckport import Error, Location, Store

from ...messages import failing_at
from .fingerprints import Fingerprint
from .manifest import USUAL_NAME, decode

VERSION = 1
_REST = 20  # after a save, wait this many times as long as it took, so that a long lock costs little
_REMEDY = "Restore it, or delete it: outputs that equal their planned result are then adopted."


@dataclass(frozen=True, kw_only=True)
class Record:
    """One result."""

    recipe: dict[str, Any]
    inputs: dict[str, Fingerprint]
    outputs: dict[str, Fingerprint]
    plugins: dict[str, str] = field(default_factory=dict)  # the digests of the local plugins that had a part in it
    readers: dict[str, str] = field(default_factory=dict)  # the format that read each source; early locks lack it
    manifest: str = USUAL_NAME  # manifests in one directory share a lock

    def to_json(self) -> dict[str, Any]:
        def files(prints: dict[str, Fingerprint]) -> dict[str, Any]:
            return {name: {k: v for k, v in each._asdict().items() if v is not None} for name, each in prints.items()}

        fields = {"recipe": self.recipe, "inputs": files(self.inputs), "outputs": files(self.outputs)}
        rare = {
            "readers": self.readers,
            "plugins": self.plugins,
            "manifest": self.manifest != USUAL_NAME and self.manifest,
        }
        return fields | {key: value for key, value in rare.items() if value}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Record:
        inputs, outputs = (
            {name: Fingerprint(each["sha256"], each["size"], each.get("etag")) for name, each in fields[side].items()}
            for side in ("inputs", "outputs")
        )
        if not inputs or not outputs:
            raise ValueError("a result lacks its files")
        return cls(
            recipe=dict(fields["recipe"]),
            inputs=inputs,
            outputs=outputs,
            plugins=dict(fields.get("plugins", {})),
            readers=dict(fields.get("readers", {})),
            manifest=fields.get("manifest", USUAL_NAME),
        )


class Lock:
    def __init__(self, place: Location, shown: str) -> None:
        self._place, self._shown = place, shown

    def read(self) -> dict[str, Record]:
        place = Location(self._place)
        with failing_at(self._shown, "read"):
            text = decode(place.data().read()) if place.exists() else ""
            if not text.strip():
                return {}
            if "\n<<<<<<< " in f"\n{text}":
                raise Error("it has a merge conflict", remedy="Keep either side, and migrate again.")
            try:
                document = json.loads(text)
                if int(document["version"]) != VERSION:
                    raise Error(
                        f"it has version {document['version']}, and this ckport reads {VERSION}",
                        remedy="Upgrade ckport.",
                    )
                return {key: Record.from_json(fields) for key, fields in document["results"].items()}
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise Error(f"it is not a valid lock ({type(error).__name__}: {error})", remedy=_REMEDY) from error

    def update(self, changes: dict[str, Record | None]) -> None:
        """Apply `changes` to the lock as it is now, since another run may have added to it. None removes a result."""
        store, directory = self._place.store, self._place.parent.path
        with failing_at(self._shown, "write"), store.lock(directory):
            records = self.read() | changes
            results = {key: record.to_json() for key, record in records.items() if record is not None}
            text = json.dumps({"results": results, "version": VERSION}, indent=2, sort_keys=True, ensure_ascii=False)
            draft = f"{directory}/{Store.HIDDEN}draft"
            store.remove(draft)  # a killed run's
            sink = store.create(draft)
            try:
                sink.pwrite(0, f"{text}\n".encode(errors="backslashreplace"))
                sink.close()
                store.sync(draft)
                store.move(draft, self._place.path)
            except BaseException:
                sink.abort()
                with suppress(OSError, Error):
                    store.remove(draft)
                raise
            store.sync(directory)

    @contextmanager
    def recording(self) -> Iterator[Callable[[str, Record | None], None]]:
        """Yields a function that takes changes. They are saved in the background, and all of them by the end."""
        pending: dict[str, Record | None] = {}
        changed, ending, failures = threading.Condition(), threading.Event(), list[Error]()

        def record(key: str, result: Record | None) -> None:
            with changed:
                pending[key] = result
                changed.notify()
            if failures:
                raise failures[0]

        def keep_saving() -> None:
            while True:
                with changed:
                    changed.wait_for(lambda: pending or ending.is_set())
                    batch = dict(pending)
                    pending.clear()
                if not batch:
                    return
                started = time.monotonic()
                try:
                    self.update(batch)
                except Error as error:
                    failures.append(error)
                    return
                ending.wait(min((time.monotonic() - started) * _REST, 10))

        thread = threading.Thread(target=keep_saving, name="ckport-lock")
        thread.start()
        try:
            yield record
        finally:
            with changed:
                ending.set()
                changed.notify()
            thread.join()
        if failures:
            raise failures[0]
