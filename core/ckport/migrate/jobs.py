"""The unit of work, which is one result, and what came of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from .._errors import without_credentials
from .._pipeline.runs import Choice, Number
from .lock import Record
from .manifest import Migration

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
        texts = {"from": migration.src_format, "to": migration.dst_format, "like": self.template}
        recipe = {
            "src": self.source,
            "step": None if self.step == "latest" else self.step,
            "transforms": [without_credentials(spec) for spec in migration.transforms] or None,
            "strict": migration.strict or None,
            **{key: without_credentials(text) for key, text in texts.items() if text},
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
    record: Record | None = None  # what the lock should now say, if that has changed
