"""From a manifest to its jobs. Whatever is wrong with the plan as a whole is found here, before anything is written."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from posixpath import dirname

import ckport
from ckport import Context, Error, Location
from ckport.text import suggest, without_credentials

from . import globs
from .jobs import Job, Outcome
from .manifest import Choice, Manifest, Migration, Number, refusal
from .project import Project

_FIELDS = ("stem", "name", "relpath", "reldir", "step")
_FIELD = re.compile(r"\{([^{}]*)\}")
_COMPRESSION = re.compile(r"(?<=.)\.(gz|bz2|xz|zst|lz4|lzma|z)$", re.IGNORECASE)
_SUFFIX = re.compile(r"(?<=.)\.[A-Za-z]\w*$")


@dataclass
class Schedule:
    jobs: list[Job] = field(default_factory=list)
    #: Sources whose destinations cannot be told, because their steps cannot be read.
    unreadable: list[Outcome] = field(default_factory=list)


def plan(manifest: Manifest, project: Project) -> Schedule:
    planner, problems = _Planner(project), []
    for migration in manifest.migrations:
        try:
            planner.add(migration)
        except (Error, OSError) as error:
            problems.append(f"{migration.label}: {project.tidy(error)}")
    reserved = {
        "the manifest": Location(manifest.path),
        "the lock": project.locate(manifest.lock, manifest.lock_options),
    }
    problems += planner.clashes(reserved)
    if problems:
        raise refusal(manifest.path, problems)
    return planner.schedule


class _Planner:
    def __init__(self, project: Project) -> None:
        self.schedule = Schedule()
        self._project, self._context = project, Context(project.registry, project.root)
        self._inputs: dict[str, str] = {}  # what each place is to the plan, by its identity
        self._writers: dict[str, list[Job]] = {}
        formats = project.registry.formats.values()
        suffixes = {suffix for each in formats for suffix in each.suffixes}
        suffixes.update(suffix for each in project.registry.archives.values() for suffix in each.suffixes)
        self._suffixes = sorted(suffixes, key=len, reverse=True)
        # A match on one of Orbax's inner files keeps its own name, which destinations and locks were made from.
        self._parts = {glob for each in formats if each.name != "orbax" for glob in each.parts} - {"*"}

    def add(self, migration: Migration) -> None:
        base = self._project.locate(globs.split(migration.src)[0] or ".", migration.src_options)
        self._project.conversion(migration, base).check()
        for name in _FIELD.findall(migration.dst):
            if name not in _FIELDS:
                raise Error(f"dst has no placeholder {{{name}}}", remedy=suggest(name, _FIELDS))
        template = None
        if migration.like is not None:
            like = self._project.locate(migration.like)
            self._inputs[_identity(like)] = "a template"
            template = self._project.name(like)
        written: dict[str, Number | None] = {}  # the step that `to` gives, for each ending of a destination's name
        for src, relative, is_dir in self._sources(migration):
            place = self._project.locate(src, migration.src_options)
            source = self._project.name(place)
            self._inputs[_identity(place)] = "a source"
            try:
                steps = self._steps(migration, place)
            except Error as error:
                reason = self._project.tidy(error)
                self.schedule.unreadable.append(Outcome(key=source, source=source, status="failed", reason=reason))
                continue
            values = {"stem": self._stem(place.name, is_dir), "name": place.name, "relpath": relative or place.name}
            for choice, number, is_member in steps:
                dst = _filled(migration.dst, {**values, "reldir": dirname(relative) or ".", "step": str(number)})
                target = self._project.locate(dst, migration.dst_options)
                if (ending := target.name.partition(".")[2]) not in written:
                    written[ending] = self._check_writer(migration, place, target)
                job = Job(
                    migration=migration,
                    src=src,
                    dst=dst,
                    source=source,
                    destination=self._project.name(target),
                    template=template,
                    step=choice,
                    in_run=number if is_member else written[ending],
                )
                self.schedule.jobs.append(job)
                self._writers.setdefault(_identity(target), []).append(job)

    def clashes(self, reserved: dict[str, Location]) -> Iterator[str]:
        roles = self._inputs | {_identity(place): role for role, place in reserved.items()}
        for identity, jobs in self._writers.items():
            first = jobs[0]
            if identity in roles:
                yield (
                    f"{first.migration.label}: the destination {first.destination} is also {roles[identity]}. "
                    "Write somewhere else, or leave it out of src with exclude."
                )
            taken: dict[Number | None, Job] = {}
            for job in jobs:
                whole_run = job is not first and None in (job.in_run, first.in_run)
                if (rival := first if whole_run else taken.setdefault(job.in_run, job)) is not job:
                    yield (
                        f"{rival.source} ({rival.migration.label}) and {job.source} ({job.migration.label}) have one "
                        f"destination, {job.key}. Tell them apart with {{stem}}, {{relpath}} or {{step}}."
                    )
                    break

    def _sources(self, migration: Migration) -> list[tuple[str, str, bool]]:
        """Each source, its path from where the wildcards begin, and whether it is a directory."""
        base, names = globs.split(migration.src)
        start, shown = self._project.locate(base or ".", migration.src_options), without_credentials(migration.src)
        if not names:
            if not start.exists() and not self._context.locate(start).exists():
                raise Error(f"src matches nothing: there is no {shown}.")
            found = [(base, "", start.is_dir())]
        else:
            matches = dict(self._merged(start, *match) for match in globs.expand(start, names))
            found = [(base + path or ".", path, is_dir) for path, is_dir in sorted(matches.items())]
            found = [match for match in found if match[2] or not migration.src.endswith("/")]
            if not found:
                raise Error(f"src '{shown}' matches nothing.")
        # A pattern starts at the manifest, or where the wildcards do; without a slash it is a name at any depth.
        patterns = [each if "/" in each.rstrip("/") else f"**/{each}" for each in migration.exclude]
        kept = [
            (src, path, is_dir)
            for src, path, is_dir in found
            if not any(globs.covers(each, path or start.name) for each in patterns)
            and not any(globs.covers(each, src) for each in migration.exclude)
        ]
        if not kept:
            raise Error(f"src '{shown}' matches nothing that exclude leaves.")
        return kept

    def _merged(self, start: Location, path: str, is_dir: bool) -> tuple[str, bool]:
        """A glob may match each shard or side file of one checkpoint."""
        if any(fnmatchcase(path.rpartition("/")[2], glob) for glob in self._parts):
            try:
                whole = self._context.locate(start / path)
            except Error:
                return path, is_dir  # its job will say why
            if f"{whole.path}/".startswith(inside := start.path.rstrip("/") + "/"):
                return whole.path[len(inside) :], whole.is_dir()
        return path, is_dir

    def _steps(self, migration: Migration, place: Location) -> list[tuple[Choice, Number | None, bool]]:
        """For each result of a source: the step to ask for, its number if needed, and whether it joins a run."""
        choice, is_named = migration.step, "{step}" in migration.dst
        if choice != "all" and not is_named:
            return [(choice, None, False)]
        if choice == "all" and (
            numbers := ckport.steps(place, format=migration.src_format, registry=self._project.registry)
        ):
            return [(number, number, not is_named) for number in numbers]
        joins = choice == "all" and not is_named and migration.dst.endswith("/")
        choice = None if choice == "all" else choice
        alone = dataclasses.replace(migration, transforms=(), like=None)
        with self._project.conversion(alone, place, step=choice) as conversion:
            number = conversion.inputs()[0].step
        if number is None and is_named:
            raise Error(f"{place} has no step, which dst needs for {{step}}.")
        return [(choice, number, joins and number is not None)]

    def _stem(self, name: str, is_dir: bool) -> str:
        """A name without its suffixes. Digits are no suffix, as in checkpoint_0.5."""
        for suffix in self._suffixes:
            if name.lower().endswith(suffix) and len(name) > len(suffix):
                return name[: -len(suffix)]
        return name if is_dir else _SUFFIX.sub("", _COMPRESSION.sub("", name))

    def _check_writer(self, migration: Migration, source: Location, target: Location) -> Number | None:
        """The step that `to` asks for, if any."""
        options = self._project.conversion(migration, source, target).check()
        if migration.step == "all" and (unfit := options.keys() & {"step", "keep"}):
            raise Error(
                'with step = "all", every step is kept under its own number', remedy=f"Leave out {min(unfit)}=."
            )
        return options.get("step")


def _filled(template: str, values: dict[str, str]) -> str:
    return _FIELD.sub(lambda match: values[match[1]], template).replace("/./", "/")


def _identity(place: Location) -> str:
    """Equal for two names of one place."""
    return os.path.normcase(os.path.realpath(place.path)) if place.store.is_local else place.store.url(place.path)
