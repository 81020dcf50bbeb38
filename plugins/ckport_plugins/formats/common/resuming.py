"""What decides whether a trainer resumes from a step: the directory that it lies in, and the number that it has."""

from collections.abc import Callable
from dataclasses import dataclass

from ckport import Location, argument, note


@dataclass(frozen=True)
class RunLayout:
    """A trainer that is given a run's root, and keeps its steps in a subdirectory of that."""

    format: str
    subdirectory: str
    is_step: Callable[[str], object]  # of a name in the subdirectory

    def directory(self, place: Location, root: bool) -> Location:
        """Where the steps of `place` lie. `root` says that it is a run's root, which a new directory cannot show."""
        nested = place / self.subdirectory
        if root or self._has_steps(nested.destination):
            return nested
        return nested if nested.destination.is_dir() and not self._has_steps(place.destination) else place

    def note_if_misplaced(self, source: Location | None, target: Location, root: bool) -> None:
        """A trainer that finds no step starts from scratch, and says little or nothing."""
        was_in_run = source is not None and self._is_subdirectory(source.parent)
        if was_in_run and not self._is_subdirectory(self.directory(target, root)):
            as_root = argument("dst_format", f"{self.format} root=true")
            note(
                f"The trainer looks for steps in ROOT/{self.subdirectory}/, and otherwise starts from scratch. "
                f"To make {target} a run's root, pass {as_root}."
            )

    def _has_steps(self, directory: Location) -> bool:
        return any(map(self.is_step, directory.names()))

    def _is_subdirectory(self, directory: Location) -> bool:
        for name in reversed(self.subdirectory.split("/")):
            if directory.name != name:
                return False
            directory = directory.parent
        return True


def note_if_relabelled(old: int | None, new: int) -> None:
    """Schedules go by the step, so a trainer goes on otherwise than it would have."""
    if old is not None and old != new:
        note(f"Step {old} was relabelled as step {new}, and training would resume from there. step={old} keeps it.")
