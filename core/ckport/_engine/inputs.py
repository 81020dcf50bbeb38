"""What an operation has found and opened."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._contract.bound import BoundFormat, Number
from .._contract.entries import FormatEntry
from .._contract.formats import Step
from .._io.location import Location
from .._ir.checkpoint import Checkpoint
from .._ir.errors import Error
from .._ir.notes import argument
from .._ir.text import some
from .names import Series

#: A number, "latest", or a label such as "best".
Choice = Number | str | None


@dataclass
class Run:
    steps: list[Step]  # the finished ones, the preferred one first
    format: FormatEntry | None  # the format whose own layout it is; otherwise each step is sniffed
    series: Series | None = None  # the numbered names that it consists of, if it has no such layout
    unfinished: list[Step] = field(default_factory=list)

    def candidates(self, choice: Choice) -> list[Step]:
        """The steps that may serve, in the order to try them."""
        if choice in (None, "all"):
            return [step for step in self.steps if step.label == self.steps[0].label]
        if not isinstance(choice, str):
            numbered = [step for step in (*self.steps, *self.unfinished) if step.number == choice]
            return numbered[:1] or [step for step in self.steps if step.number is None and step.label is None]
        labelled = [step for step in self.steps if step.label == choice]
        return labelled or [step for step in self.steps if step.label is None and choice == "latest"]

    def lacks(self, choice: Choice) -> Error:
        names = dict.fromkeys(each for step in self.steps for each in (step.number, step.label) if each is not None)
        remedy = f"Choose from {some(names, 12)}." if names else f"Leave out {argument('step')}."
        return Error(f"it has no step {choice}", remedy=remedy)


@dataclass
class Opened:
    checkpoint: Checkpoint
    format: BoundFormat
    location: Location
    run: Run | None = None
    step: Step | None = None

    @property
    def directory(self) -> Location:
        return self.location if self.location.is_dir() else self.location.parent

    def files(self) -> list[Location]:
        """The checkpoint's own files: those that its format lists, or else those that reading it opened."""
        place, home = self.location, self.directory
        if (listed := self.format.files(place)) is not None:
            return listed
        companions = {(home / name).path for name in self.checkpoint.metadata.companions}
        inside = home.path.rstrip("/") + "/"
        # Beside a file, what does not share its stem is a neighbour, even if the reader looked at it.
        own = inside if place.is_dir() else inside + place.name.partition(".")[0]
        paths = [path for path in place.view.files if path.startswith(own) and path not in companions]
        return [home / path.removeprefix(inside) for path in paths]

    def files_read(self) -> list[Location]:
        """Every file that has been opened for it so far, wherever it lies."""
        found = []
        for path in list(self.location.view.files):
            home = self.directory
            while not path.startswith(inside := home.path.rstrip("/") + "/") and home.parent != home:
                home = home.parent
            found.append(home / path.removeprefix(inside))
        return found
