"""The one owner of removal. The dry run, the early refusal and the write itself all ask here.

A write removes the files that the new ones replace by name, and the rest of that same checkpoint. `keep=` removes the
older steps of the series that the new step joins. In doubt, files stay, and a note says which option settles it.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from ..._contract.bound import Number
from ..._contract.formats import Step
from ..._io.draft import Created
from ..._io.local import links_under, real_name
from ..._io.location import Location
from ..._io.staging import Staging
from ..._ir.errors import Error
from ..._ir.notes import argument, collecting, note
from ..._ir.text import some
from ..reading import sniffing
from .placing import Placement, own_files

_MOST_LINKS = 40  # in one chain, as for the kernel


@dataclass
class Replacement:
    """What a result displaces. Names start at the directory that holds its destination."""

    files: list[str] = field(default_factory=list)  # each file and link that goes
    entries: list[str] = field(default_factory=list)  # the same, with a directory that gives way to a file as one
    obstacle: Error | None = None  # why it takes `overwrite`

    def refuse_unless(self, overwrite: bool) -> None:
        if self.obstacle is not None and not overwrite:
            raise self.obstacle


def replacement(placement: Placement, created: Created) -> Replacement:
    target, base = Location(placement.target), Location(placement.target.parent)
    taken = _taken(base, created.names)
    occupant = _names(base, own_files(target, placement, damaged=True)) if _is_whole_directory(placement) else []
    old = [name for files in _old_checkpoints(placement, created, taken) for name in _names(base, files)]
    if occupant and _is_same_checkpoint(occupant, placement, created, taken):
        old += occupant
    directories = [name for name in taken if (base / name).is_dir() and not _is_link(base / name)]
    for name in directories:
        _refuse_if_shared(base / name, name, set(old))
    files = [name for name in dict.fromkeys([*old, *taken]) if name not in directories]
    files = _without_following_links(placement, base, files)
    entries = [*directories, *(name for name in files if not _is_under(name, directories))]

    found, overwrite = Replacement(files, entries), argument("overwrite", True)
    if blocking := [name for name in entries if name not in created.renewed]:
        what = f"step {placement.step}" if placement.step is not None and old else base / blocking[0]
        found.obstacle = Error(f"{what} already exists", remedy=f"Pass {overwrite} to replace it.")
    elif occupant:
        found.obstacle = Error(
            f"it holds {base / occupant[0]} already", remedy=f"Pass {overwrite} to write beside that."
        )
    return found


def _is_whole_directory(placement: Placement) -> bool:
    """Whether the target is a directory that may itself be a checkpoint, as opposed to a run."""
    return not placement.is_run and Location(placement.target).is_dir()


def _is_same_checkpoint(occupant: list[str], placement: Placement, created: Created, taken: Collection[str]) -> bool:
    """Whether the checkpoint that a directory opens as is the one that is replaced, and no neighbour of it."""
    if any(name in taken or _is_under(name, taken) for name in occupant):
        return True
    # A format that says which names its result stands for can have several checkpoints in one directory.
    return not created.superseded and sniffing.claims(
        placement.writer.entry, Location(placement.target), placement.operation
    )


def _old_checkpoints(placement: Placement, created: Created, taken: Collection[str]) -> Iterator[list[Location]]:
    """The files of each checkpoint that has the new one's name."""
    target, writer = Location(placement.target), placement.writer
    if placement.has_own_layout:
        for step in placement.same_steps():
            files = _files_in(step) if (listed := writer.files(step.location)) is None else listed
            # Under a further label, such as "latest" beside "best", the writer may not have put this step.
            if step.label == placement.main_label() or any(name in taken for name in _names(target.parent, files)):
                yield files
        return
    if not target.is_dir():
        yield own_files(target, placement, damaged=True)
    names = set(created.superseded)
    if created.names and created.commit in taken and created.commit not in created.renewed:
        names.add(created.commit)
    for place in (target.parent / name for name in sorted(names)):
        if place != target and place.is_file():
            # A name that the writer has given up goes even if it no longer opens, or its loader would still take it.
            yield own_files(place, placement) or [place]


def _files_in(step: Step) -> list[Location]:
    parts = step.files or (step.location,)
    return [file for part in parts for file in ([part / name for name in part.walk()] if part.is_dir() else [part])]


def _taken(base: Location, names: Iterable[str]) -> dict[str, None]:
    """What stands in the way of new files: anything with their names, and files where they need a directory."""
    is_directory: dict[str, bool] = {"": True}
    taken: dict[str, None] = {}

    def can_enter(name: str) -> bool:
        if name not in is_directory:
            is_reached = can_enter(name.rpartition("/")[0])
            is_directory[name] = is_reached and (base / name).is_dir()
            if is_reached and not is_directory[name] and _is_there(base / name):
                taken[name] = None
        return is_directory[name]

    for name in names:
        if can_enter(name.rpartition("/")[0]) and _is_there(base / name):
            taken[name] = None
    return taken


def _refuse_if_shared(directory: Location, name: str, old: set[str]) -> None:
    if foreign := [file for file in _everything_in(directory) if f"{name}/{file}" not in old]:
        raise Error(
            f"{directory} is a directory that holds other files ({some(foreign)}), which are never removed",
            remedy="Choose another name.",
        )


def _without_following_links(placement: Placement, base: Location, files: list[str]) -> list[str]:
    """`files`, with a link to a directory in place of what lies behind it. That belongs to another name."""
    roots = [step.location for step in placement.same_steps()] if placement.is_run else [placement.target]
    tops, going, links = _names(base, roots), set(files), list[str]()
    directories = {name[:end] for name in files for end, letter in enumerate(name) if letter == "/"}
    for name in sorted(directories):
        link = base / name
        if (name in tops or _is_under(name, tops)) and not _is_under(name, links) and _is_link(link):
            if any(f"{name}/{file}" not in going for file in link.walk()):
                behind = os.path.realpath(link.path)
                raise Error(
                    f"{link} is a link to {behind}, whose files would change", remedy="Name that, or remove the link."
                )
            links.append(name)
    return list(dict.fromkeys([*links, *(name for name in files if not _is_under(name, links))]))


def refuse_part(placement: Placement, source: Location | None) -> None:
    """One shard or side file must not be replaced by a whole checkpoint, which would leave a mixture."""
    target = placement.target
    if not target.is_file() or target == source:
        return
    try:
        with collecting():
            whole = sniffing.whole_of(
                Location(target), placement.operation.registry.formats.values(), placement.operation
            )
    except Error:
        return  # the rest of it is missing
    if whole != target:
        raise Error(
            f"it is one file of the checkpoint {whole}", remedy="Name that to replace all of it, or choose a new name."
        )


# Pruning


def kept_numbers(placement: Placement, new: Collection[Number]) -> set[Number]:
    """The steps that `keep=` leaves, of those that are there and those that are `new`."""
    numbers = {*new, *(step.number for step in placement.steps if step.number is not None)}
    newest, last = sorted(numbers, reverse=True)[: placement.keep], max(new)
    return {*newest, *(number for number in numbers if number >= last)}


def surplus(placement: Placement, new: Collection[Number]) -> list[Step]:
    """The steps to prune once those numbered `new` are there, oldest first, each with all its files."""
    if placement.keep is None:
        return []
    if len(series := sorted({step.series for step in placement.steps if step.number is not None})) > 1:
        note(f"Nothing was pruned, since {placement.target} holds several series: {some(f'{s}*' for s in series)}.")
        return []
    kept = kept_numbers(placement, new)
    old = [step for step in placement.steps if step.number is not None and step.number not in kept]
    old.sort(key=lambda step: step.number or 0)
    return _without_linked(old, placement.target if placement.is_run else placement.target.parent)


def _without_linked(steps: list[Step], run: Location) -> list[Step]:
    """The steps that no link in the run directory leads to."""
    if not steps or not run.store.is_local:
        return steps
    owners = {real_name(part.path): step for step in steps for part in step.files or (step.location,)}

    def owner_of(path: str) -> Step | None:
        while path not in owners and os.path.dirname(path) != path:
            path = os.path.dirname(path)
        return owners.get(path)

    going = list(steps)
    homes = {os.path.realpath(place.path) for place in (run, *(step.location.parent for step in steps))}
    links = sorted({link for home in homes for link in links_under(home, depth=1)})
    while True:  # a step that stays keeps those that its own links lead to
        for link in (link for link in links if owner_of(link) not in going):
            if (step := next((s for s in map(owner_of, _chain(link)) if s in going), None)) is not None:
                note(f"{step.location} was not pruned, because the link {os.path.basename(link)} leads to it.")
                going.remove(step)
                break
        else:
            return going


def _chain(link: str) -> Iterator[str]:
    """Each name that a link passes through, other links too."""
    for _ in range(_MOST_LINKS):
        if not os.path.islink(link):
            return
        written = os.path.join(os.path.dirname(link), os.readlink(link)).rstrip("/")
        yield os.path.normpath(written)
        yield (link := real_name(written))


def prune(steps: list[Step], staging: Staging) -> list[Location]:
    """Remove each step that can be removed, and return what went. The new step is safe by now, so nothing fails."""
    gone = []
    for step in steps:
        try:
            for part in step.files or (step.location,):
                staging.discard(part)
                gone.append(part)
        except (OSError, Error) as error:
            cause = str(getattr(error, "strerror", None) or error).rstrip(".")
            note(f"The new step was written, but {step.location} could not be deleted: {cause}.")
    return gone


# Names


def _names(base: Location, places: Iterable[Location]) -> list[str]:
    inside = base.path.rstrip("/") + "/"
    return [place.path.removeprefix(inside) for place in places if place.path.startswith(inside)]


def _is_under(name: str, directories: Collection[str]) -> bool:
    while name := name.rpartition("/")[0]:
        if name in directories:
            return True
    return False


def _is_link(place: Location) -> bool:
    return place.store.is_local and os.path.islink(place.path)


def _is_there(place: Location) -> bool:
    return place.exists() or _is_link(place)  # a link may wait for its file, as git-annex's do


def _everything_in(directory: Location) -> Iterator[str]:
    """Its files and its links, even those that lead nowhere."""
    yield from directory.walk()
    for inner, _, files in os.walk(directory.path) if directory.store.is_local else ():
        paths = (os.path.join(inner, name) for name in files)
        yield from (os.path.relpath(path, directory.path) for path in paths if not os.path.exists(path))
