"""One job, on whichever process or machine runs it: judge its result against the lock, and redo it if need be."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ckport import Conversion, Error, Input, Location, Report
from ckport.text import some

from .fingerprints import Fingerprint
from .jobs import Job, Outcome
from .lock import Record
from .project import Project


@dataclass(frozen=True, kw_only=True)
class Task:
    """A job with all that a worker needs to know."""

    job: Job
    record: Record | None
    project: Project = dataclasses.field(repr=False)
    manifest: str
    check: bool = False
    dry_run: bool = False
    deep: bool = False
    force: bool = False


def perform(task: Task, scheduler: str | None = None) -> Outcome:
    """Never raises, short of an interruption: one bad checkpoint does not stop the rest.

    On a worker, `scheduler` is its own. A result of several files is then spread over the other workers.
    """
    try:
        return _Work(task, scheduler).run()
    except Error as error:
        return task.job.outcome("failed", task.project.tidy(error))
    except Exception as error:
        return task.job.outcome("failed", task.project.tidy(f"{task.job.source}: {type(error).__name__}: {error}"))


@dataclass
class _Survey:
    """Recorded files, as they are now."""

    same: dict[str, Fingerprint] = dataclasses.field(default_factory=dict)
    changed: list[str] = dataclasses.field(default_factory=list)
    missing: list[str] = dataclasses.field(default_factory=list)
    readers: dict[str, str] = dataclasses.field(default_factory=dict)  # of the sources that were opened to tell


class _Work:
    def __init__(self, task: Task, scheduler: str | None) -> None:
        self._scheduler = scheduler
        self._task, self._job, self._project = task, task.job, task.project
        job, migration, project = task.job, task.job.migration, task.project
        self._src = project.locate(job.src, migration.src_options)
        if "://" not in job.dst and not job.dst.startswith("/"):
            project.require_root()
            # A format may record its destination, and the clone's path must not get in.
            self._dst = Location(job.destination + "/" * job.dst.endswith("/"), directory=project.root)
        else:
            self._dst = project.locate(job.dst, migration.dst_options)
        self._outputs = _Survey()

    def run(self) -> Outcome:
        outcome = self._judge()
        return outcome if self._task.check or outcome.status == "current" else self._redo(outcome)

    def _conversion(self) -> Conversion:
        job = self._job
        as_step = job.migration.step == "all" and job.in_run is not None
        return self._project.conversion(job.migration, self._src, self._dst, step=job.step, as_step=as_step)

    # Judging

    def _judge(self) -> Outcome:
        job, record = self._job, self._task.record
        if record is None:
            if self._task.check and self._dst.exists():
                return job.outcome("stale", "the lock has no record of it")
            return job.outcome("missing", "it has not been written")
        outputs = self._outputs = self._survey(record.outputs, [self._dst])
        if outputs.changed:
            return job.outcome("altered", f"{some(outputs.changed)} has changed since it was written")
        if outputs.missing:
            return job.outcome("missing", f"{some(outputs.missing)} is missing")
        if keys := _differing(record.recipe, job.recipe):
            return job.outcome("stale", f"the recipe has changed in {', '.join(keys)}")
        if plugins := [n for n in _differing(record.plugins, self._project.plugin_digests) if n in record.plugins]:
            return job.outcome("stale", f"the plugin {some(plugins)} has changed")
        inputs = self._survey_inputs(record)
        if inputs.changed or inputs.missing:
            return job.outcome("stale", f"the input {some(inputs.changed + inputs.missing)} has changed")
        for name, then in record.readers.items():
            if (reader := inputs.readers.get(name, then)) != then:
                return job.outcome("stale", f"{name} was read as {then}, and is now read as {reader}")
        # A file that was uploaded again may have a new ETag.
        now = dataclasses.replace(record, inputs=inputs.same, outputs=outputs.same, manifest=self._task.manifest)
        return job.outcome("current", record=None if now == record else now)

    def _survey_inputs(self, record: Record) -> _Survey:
        source, template = self._job.source, self._job.template
        named = {source} if template is None or "://" in template else {source, template}
        if record.inputs.keys() == named and not self._task.deep and not self._may_read_otherwise(record):
            return self._survey(record.inputs, [self._src])
        # Which files count depends on what else is there, such as a newer step, and only their formats can tell.
        with self._conversion() as conversion:
            inputs = conversion.inputs()
        survey = self._survey(record.inputs, [self._src, *(each.location for each in inputs)])
        survey.changed[:0] = sorted(self._files_of(inputs).keys() - record.inputs.keys())
        survey.readers = self._readers(inputs)
        return survey

    def _may_read_otherwise(self, record: Record) -> bool:
        """Whether a plugin's format has come or gone, which only opening the source can settle."""
        formats = self._project.registry.formats
        has_plugins = any(entry.origin != "ckport" for entry in formats.values())
        return bool(record.readers) and (has_plugins or not formats.keys() >= set(record.readers.values()))

    def _survey(self, recorded: dict[str, Fingerprint], near: list[Location]) -> _Survey:
        survey = _Survey()
        for name, then in recorded.items():
            place = self._project.find(name, near)
            now = None if place is None else self._project.fingerprints.take(place, None if self._task.deep else then)
            if now is None:
                survey.missing.append(name)
            elif now.sha256 == then.sha256:
                survey.same[name] = now
            else:
                survey.changed.append(name)
        return survey

    # Redoing

    def _redo(self, judged: Outcome) -> Outcome:
        with self._conversion() as conversion:
            conversion.target()  # its format may open more
            # Before the write, which fails if they have changed since.
            inputs = self._fingerprints(self._files_of(conversion.inputs()).values())
            report = self._settle(conversion, judged, inputs)
            told: dict[str, Any] = {"notes": tuple(map(self._project.tidy, conversion.notes))}
            if report is not None:
                told |= {"replaced": report.replaced, "pruned": report.pruned}
            if self._task.dry_run:
                return dataclasses.replace(judged, **told)
            read = conversion.inputs()
            read_since = [file for name, file in self._files_of(read).items() if name not in inputs]
            written = [*self._own_files(conversion, report), *_carried(conversion.target(), read[0])]
            record = Record(
                recipe=self._job.recipe,
                inputs=inputs | self._fingerprints(read_since),
                outputs=self._fingerprints(written),
                plugins=self._project.digests_of(conversion.plugins()),
                readers=self._readers(read),
                manifest=self._task.manifest,
            )
        reason = judged.reason if self._task.record is not None else ""
        return self._job.outcome("adopted" if report is None else "converted", reason, record=record, **told)

    def _settle(self, conversion: Conversion, judged: Outcome, inputs: dict[str, Fingerprint]) -> Report | None:
        """Bring the planned result about, or foresee that. None if the one that is there is adopted."""
        task, outputs = self._task, self._outputs
        if (there := conversion.existing()) and not task.dry_run:
            conversion.recover()
            there = conversion.existing()
        names = self._named(there).keys()
        if shared := names & inputs.keys():
            raise Error(f"that would replace its own input {some(sorted(shared))}.").at(self._dst, "write")
        is_ours = not outputs.changed and names <= outputs.same.keys()
        if not is_ours:
            if self._adopts(conversion):
                return None
            if not task.force:
                why = judged.reason if outputs.changed else "it already exists, the lock has no record of it"
                cause = f"{why}, and it differs from the planned result"
                raise Error(cause, remedy="Pass --force to replace it.").at(self._dst, "write")
        overwrite = task.force or not outputs.same.keys().isdisjoint(names or outputs.same)
        try:
            return conversion.run(
                overwrite=overwrite,
                strict=self._job.migration.strict,
                dry_run=task.dry_run,
                sync=True,
                scheduler=self._scheduler,
            )
        except Error:
            if not there and conversion.existing() and self._adopts(conversion):  # another run was quicker
                return None
            raise

    def _adopts(self, conversion: Conversion) -> bool:
        if not conversion.is_written():
            return False
        if self._job.migration.strict:
            conversion.run(overwrite=True, strict=True, dry_run=True)  # refuses a loss
        for file in () if self._task.dry_run else conversion.existing():
            file.store.sync(file.path)
        return True

    def _own_files(self, conversion: Conversion, report: Report | None) -> list[Location]:
        """A step's leave out what it shares with the others, such as an index that each of them renews."""
        files = [] if report is None else [conversion.target().parent / name for name in report.files]
        own = conversion.existing() if len(files) != 1 else []
        return own if own and self._job.in_run is not None else own + files

    def _files_of(self, inputs: list[Input]) -> dict[str, Location]:
        return self._named(file for each in inputs for file in (*each.files, *each.companions))

    def _readers(self, inputs: list[Input]) -> dict[str, str]:
        return {self._project.name(each.location): each.format for each in inputs if each.format is not None}

    def _named(self, files: Iterable[Location]) -> dict[str, Location]:
        return {self._project.name(file): file for file in files}

    def _fingerprints(self, files: Iterable[Location]) -> dict[str, Fingerprint]:
        named, fingerprints = self._named(files), self._project.fingerprints
        if self._scheduler is not None and len(named) > 1:
            fingerprints.take_on_workers(named.values())
        taken = {name: fingerprints.take(file) for name, file in named.items()}
        return {name: found for name, found in taken.items() if found is not None}


def _differing(then: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return sorted(key for key in then.keys() | now.keys() if then.get(key) != now.get(key))


def _carried(target: Location, source: Input) -> list[Location]:
    """Where the files that came with the source would be, if the format carries them."""
    return [target / file.name for file in source.companions] if target.is_dir() else []
