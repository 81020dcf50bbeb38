"""What a plugin sees of the operation that calls it."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Self

from .._contract.registry import Registry, default_registry
from .._io.location import Location, Place
from .._ir.checkpoint import Checkpoint
from .._ir.errors import Error
from .._ir.notes import Notes, collecting, current_notes, note
from .inputs import Choice
from .operation import Operation
from .reading import sniffing
from .reading.opening import Source


class Context:
    """Given to a transform's factory, or to a format's method, that has a parameter named `context`."""

    def __init__(self, registry: Registry | None = None, directory: str | None = None) -> None:
        resolve = None if directory is None else partial(_relative_to, directory)
        self._operation = start_operation(registry, current_notes(), resolve)

    @classmethod
    def of(cls, operation: Operation) -> Context:
        """For the core."""
        context = cls.__new__(cls)
        vars(context).update(_operation=operation)
        return context

    @property
    def registry(self) -> Registry:
        return self._operation.registry

    @registry.setter
    def registry(self, registry: Registry) -> None:
        self._operation.registry = registry

    @property
    def like(self) -> Checkpoint | None:
        """The template that the result must fit, if the user gave one."""
        return self._operation.like

    @like.setter
    def like(self, template: Checkpoint | None) -> None:
        self._operation.like = template

    @property
    def following(self) -> tuple[str | None, ...]:
        """The names of the transforms that come after this one in the chain. A function has None."""
        return self._operation.following

    def open(self, place: Place, *, format: str | None = None, step: Choice = None) -> Checkpoint:
        """Open another checkpoint. It counts as an input of the conversion, and is closed with it."""
        return open_input(self._operation, place, format, step)

    def file(self, place: Place) -> Location:
        """A plain file to read, such as a config. It counts as an input of the conversion."""
        return self._operation.locate_file(place)

    def history(self, count: int, *, inclusive: bool = False) -> list[Checkpoint]:
        """The `count` steps before the source's in its run directory, newest first. `inclusive` starts at its own.

        A final model that lies beside its run's steps, as a Trainer leaves it, is none of them and comes after all.
        """
        operation = self._operation
        alone = Error("the source is one checkpoint, so it has no earlier steps", remedy="Name its run directory.")
        if operation.source is None or not operation.opened:
            raise alone
        current, source = operation.opened[0], Source(operation.source, operation.source_format, operation)
        if (run := current.run or source.run()) is None:
            raise alone
        now = None if current.run is None else current.checkpoint.metadata.step
        label = current.step and current.step.label
        own = [current.checkpoint] if inclusive and current.run is not None and count else []
        earlier = [
            step
            for step in run.steps
            if step.label == label and step.number is not None and (now is None or step.number < now)
        ]
        if len(earlier) < (wanted := count - len(own)):
            before = "" if now is None else f" before step {now}"
            raise Error(f"{operation.source} has {len(earlier)} steps{before}, not {wanted}.")
        with collecting():  # what lies beside those steps, such as an optimizer's state, is no loss to the result
            opened = [source.open_step(run, step) for step in earlier[:wanted]]
        for each in opened:
            if lack := each.checkpoint.metadata.partial:
                note(f"{each.location} is only a part of a checkpoint. {lack}", loss=True)
        operation.opened += opened
        return own + [each.checkpoint for each in opened]

    def locate(self, place: Place) -> Location:
        """The checkpoint that a shard, a side file or a bare prefix belongs to; otherwise the place itself."""
        with collecting():
            return sniffing.whole_of(self._operation.locate(place), self.registry.formats.values(), self._operation)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._operation.storage.close()


def start_operation(registry: Registry | None, notes: Notes, resolve: Callable[[str], str] | None = None) -> Operation:
    operation = Operation(registry=registry or default_registry(), notes=notes, resolve=resolve)
    operation.context = Context.of(operation)
    return operation


def open_input(operation: Operation, place: Place, format: str | None = None, step: Choice = None) -> Checkpoint:
    operation.opened.append(opened := Source(operation.locate(place), format, operation).open(step))
    return opened.checkpoint


def _relative_to(directory: str, text: str) -> str:
    return text if "://" in text or text.startswith("~") else os.path.join(directory, text)
