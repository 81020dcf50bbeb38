"""One job, on whichever process or machine runs it: judge its result against the lock, and redo it if need be."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .._errors import Error, some
from .._notes import Notes, collecting
from .._pipeline.context import Context
from .._pipeline.converting import Conversion, foresee
from .._pipeline.writing import Plan, Policy, Written
from .._plugins.contract import Step
from .._plugins.specs import split_spec
from .._storage.location import Location
from .._storage.looking import one_look
from .._storage.staging import Staging
from . import adopting
from .fingerprints import Fingerprint
from .jobs import Job, Outcome
from .lock import Record
from .project import PortableReading, Project

_FORCE = "Pass --force to replace it."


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


def perform(task: Task) -> Outcome:
    """Never raises, short of an interruption: one bad checkpoint does not stop the rest."""
    try:
        return _Work(task).run()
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
    def __init__(self, task: Task) -> None:
        self._task, self._job, self._project = task, task.job, task.project
        job, migration, project = task.job, task.job.migration, task.project
        self._dst = project.locate(job.dst, migration.dst_options)
        self._src = project.locate(job.src, migration.src_options)
        if "://" not in job.dst and not job.dst.startswith("/"):
            project.require_root()
            self._dst._shown = job.destination  # a format may record it, and the clone's path must not get in
        self._reading = PortableReading(
            src=self._src,
            format=migration.src_format,
            step=job.step,
            transforms=migration.transforms,
            like=migration.like,
            registry=project.registry,
            directory=project.root,
        )
        self._outputs = _Survey()

    def run(self) -> Outcome:
        with one_look():
            outcome = self._judge()
        return outcome if self._task.check or outcome.status == "current" else self._redo(outcome)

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
        with self._reading.context() as context, collecting():
            self._reading.open(context)
            files = set(self._named(_inputs(context)))
            if not record.readers:  # the release that wrote it carried fewer companions
                files -= self._named(_companions_read(context)).keys()
            survey = self._survey(record.inputs, [self._src, *context._inputs()])
            survey.readers = self._readers(context)
        survey.changed[:0] = sorted(files - record.inputs.keys())
        return survey

    def _may_read_otherwise(self, record: Record) -> bool:
        """Whether a plugin's format has come or gone, which only opening the source can settle."""
        formats = self._project.registry.formats
        has_plugins = any(not entry.is_built_in for entry in formats.values())
        return bool(record.readers) and (has_plugins or not formats.keys() >= set(record.readers.values()))

    def _readers(self, context: Context) -> dict[str, str]:
        return {self._project.name(opened.location): opened.format.entry.name for opened in context._opened}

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
        job = self._job
        as_step = job.migration.step == "all" and job.in_run is not None
        conversion = Conversion(reading=self._reading, dst=self._dst, format=job.migration.dst_format, as_step=as_step)
        policy = Policy(overwrite=True, strict=job.migration.strict, sync=True)
        with conversion.planned() as (_, plan, notes):
            context = plan.placement.context
            prune = plan.surplus
            plan.check(policy, notes)
            inputs = self._fingerprints(_inputs(context))  # before the write, which fails if they have changed since
            settled = self._settle(plan, policy, notes, judged, inputs, prune)
            told: dict[str, Any] = {
                "notes": tuple(map(self._project.tidy, notes)),
                "replaced": tuple(self._named(plan.placement.target.parent / name for name in settled.replaced)),
                "pruned": tuple(self._named(settled.pruned)),
            }
            if self._task.dry_run:
                return dataclasses.replace(judged, **told)
            read = (file for name, file in self._named(_inputs(context)).items() if name not in inputs)
            record = Record(
                recipe=job.recipe,
                inputs=inputs | self._fingerprints(read),
                outputs=self._fingerprints([*self._own_files(plan, settled), *_companions(plan)]),
                plugins=self._plugins(plan),
                readers=self._readers(context),
                manifest=self._task.manifest,
            )
        reason = judged.reason if self._task.record is not None else ""
        return job.outcome("converted" if settled.files else "adopted", reason, record=record, **told)

    def _settle(
        self,
        plan: Plan,
        policy: Policy,
        notes: Notes,
        judged: Outcome,
        inputs: dict[str, Fingerprint],
        prune: list[Step],
    ) -> Written:
        """Bring the planned result about, or foresee that. No file is written if the one that is there is adopted."""
        outputs = self._outputs
        if (there := _files_at(plan)) and not self._task.dry_run:
            with Staging(plan.placement.target):  # entering finishes or undoes what a killed run left here
                there = _files_at(plan)
        names = self._named(there).keys()
        if shared := names & inputs.keys():
            raise Error(f"cannot write {self._dst}: that would replace its own input {some(sorted(shared))}.")
        is_ours = not outputs.changed and names <= outputs.same.keys()
        if not is_ours:
            if adopting.is_there(plan):
                return self._adopt(plan)
            if not self._task.force:
                why = judged.reason if outputs.changed else "it is there already, the lock has no record of it"
                raise Error(f"cannot write {self._dst}: {why}, and it differs from the planned result. {_FORCE}")
        overwrite = self._task.force or not outputs.same.keys().isdisjoint(names or outputs.same)
        policy = dataclasses.replace(policy, overwrite=overwrite)
        if self._task.dry_run:
            return foresee(plan, policy, prune)
        try:
            return plan.write(policy, notes, prune)
        except Error:
            if not there and _files_at(plan) and adopting.is_there(plan):  # another run was quicker
                return self._adopt(plan)
            raise

    def _adopt(self, plan: Plan) -> Written:
        plan.placement.context._check_unchanged()
        for file in () if self._task.dry_run else _files_at(plan):
            file._store.sync(file._path)
        return Written()

    def _own_files(self, plan: Plan, written: Written) -> list[Location]:
        """A step's leave out what it shares with the others, such as an index that each of them renews."""
        files = [plan.placement.target.parent / name for name in written.files]
        own = _files_at(plan) if len(files) != 1 else []
        return own if own and self._job.in_run is not None else own + files

    def _plugins(self, plan: Plan) -> dict[str, str]:
        project, registry = self._project, self._project.registry
        if not project.origins:
            return {}
        used = [
            *(registry.transforms[split_spec(spec)[0] or ""] for spec in self._job.migration.transforms),
            *(opened.format.entry for opened in plan.placement.context._opened),
            plan.placement.writer.entry,
            *registry.pickle_types.values(),  # any file may hold one
        ]
        names = {project.origins[entry.origin] for entry in used if entry.origin in project.origins}
        return {name: project.plugin_digests[name] for name in sorted(names)}

    def _named(self, files: Iterable[Location]) -> dict[str, Location]:
        return {self._project.name(file): file for file in files}

    def _fingerprints(self, files: Iterable[Location]) -> dict[str, Fingerprint]:
        taken = {name: self._project.fingerprints.take(file) for name, file in self._named(files).items()}
        return {name: found for name, found in taken.items() if found is not None}


def _differing(then: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return sorted(key for key in then.keys() | now.keys() if then.get(key) != now.get(key))


def _files_at(plan: Plan) -> list[Location]:
    """The files that are where the result goes, without those that each save renews."""
    names = plan.replacement().files
    return [plan.placement.target.parent._fresh() / name for name in names if name not in plan.rehearsed.renewed]


def _inputs(context: Context) -> Iterator[Location]:
    """Every file that the checkpoints of a conversion are made of, or that has been read for it so far."""
    yield from context._files
    yield from _companions_read(context)
    for opened in context._opened:
        place = opened.location
        home = place if place.is_dir() else place.parent
        yield from opened.files()
        yield from [place] if place.is_file() else []
        for path in list(place._visit.files):
            while not path.startswith(inside := home._path.rstrip("/") + "/") and home.parent != home:
                home = home.parent
            yield home / path.removeprefix(inside)


def _companions_read(context: Context) -> Iterator[Location]:
    for opened in context._opened:
        home = opened.location if opened.location.is_dir() else opened.location.parent
        yield from filter(Location.is_file, (home / name for name in opened.checkpoint.metadata.companions))


def _companions(plan: Plan) -> list[Location]:
    """Where the files that came with the source would be, if the format carries them."""
    target = plan.placement.target._fresh()
    names = plan.native.metadata.companions
    return [target / name for name in names] if names and target.is_dir() else []
