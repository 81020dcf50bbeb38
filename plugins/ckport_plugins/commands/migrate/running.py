"""A whole run: only this process reads and writes the lock."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from ckport import Registry

from . import runners
from .jobs import Outcome
from .lock import Lock
from .manifest import Manifest
from .planning import plan
from .project import Project
from .worker import Task


@dataclass(frozen=True, kw_only=True)
class Run:
    check: bool = False
    dry_run: bool = False
    deep: bool = False
    force: bool = False
    jobs: int = 1
    scheduler: str | None = None
    plugins: tuple[str, ...] = ()  # beside the manifest's

    def over(self, manifest: Manifest, installed: Registry, tell: Callable[[Outcome], object]) -> list[Outcome]:
        """Every outcome, in the order of the plan. `tell` hears of each as it comes."""
        plugins = [*manifest.plugins, *map(os.path.abspath, self.plugins)]
        project = Project.at(manifest.root, plugins, manifest.maps, installed)
        schedule, name = plan(manifest, project), os.path.basename(manifest.path)
        place = project.locate(manifest.lock, manifest.lock_options)
        lock = Lock(place, project.name(place))
        records = lock.read()
        flags = {"check": self.check, "dry_run": self.dry_run, "deep": self.deep, "force": self.force}
        tasks = [
            Task(job=job, record=records.get(job.key), project=project, manifest=name, **flags) for job in schedule.jobs
        ]
        is_recording = not self.check and not self.dry_run
        done: dict[str, Outcome] = {}
        for outcome in schedule.unreadable:
            tell(outcome)
        with lock.recording() as record, closing(self._outcomes(tasks)) as outcomes:
            for outcome in outcomes:
                done[outcome.key] = outcome
                if outcome.record is not None and is_recording:
                    record(outcome.key, outcome.record)
                tell(outcome)
            unknown = {outcome.source for outcome in schedule.unreadable}
            for key, old in records.items():
                if is_recording and key not in done and old.manifest == name and old.recipe.get("src") not in unknown:
                    record(key, None)
        return [*schedule.unreadable, *(done[job.key] for job in schedule.jobs)]

    def _outcomes(self, tasks: list[Task]) -> runners.Outcomes:
        if self.scheduler is not None:
            return runners.on_dask(tasks, self.scheduler)
        return runners.in_processes(tasks, self.jobs) if min(self.jobs, len(tasks)) > 1 else runners.here(tasks)
