"""The unit of work, which is one result, and what came of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from ckport.text import plain_spec

from .lock import Record
from .manifest import Choice, Migration, Number

#: After `--check`, "missing", "stale" and "altered" are the ways in which a result is not up to date.
Status = Literal["converted", "adopted", "current", "missing", "stale", "altered", "failed"]


@dataclass(frozen=True, kw_only=True)
class Job:
    migration: Migration
    src: str  # as `Project.locate` takes them, so perhaps with credentials
    dst: str
    source: str  # as reports and the lock show them
    destination: str
    template: str | None = None
    step: Choice = None  # what is read
    in_run: Number | None = None  # the step that is written, if the destination is a run that others share

    @property
    def key(self) -> str:
        return self.destination if self.in_run is None else f"{self.destination} step={self.in_run}"

    @property
    def recipe(self) -> dict[str, Any]:
        """All that decides the result, besides the contents of its inputs."""
        migration = self.migration
        recipe = {
            "src": self.source,
            "step": None if self.step == "latest" else self.step,
            "transforms": [plain_spec(spec) for spec in migration.transforms] or None,
            "strict": migration.strict or None,
            "from": plain_spec(migration.src_format or "") or None,
            "to": plain_spec(migration.dst_format or "") or None,
            "like": self.template,
        }
        return {key: value for key, value in recipe.items() if value is not None}

    def outcome(self, status: Status, reason: str = "", **more: Any) -> Outcome:
        return Outcome(key=self.key, source=self.source, status=status, reason=reason, **more)

    def __repr__(self) -> str:
        return f"<Job {self.key}>"


@dataclass(frozen=True, kw_only=True)
class Outcome:
    key: str
    source: str
    status: Status
    reason: str = ""
    notes: tuple[str, ...] = ()
    replaced: tuple[str, ...] = ()  # as in a `Report`; after a dry run, what would be
    pruned: tuple[str, ...] = ()
    record: Record | None = None  # what the lock should now say, if that has changed
