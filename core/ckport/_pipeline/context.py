"""One operation's surroundings: its registry, and everything that it has opened."""

from __future__ import annotations

import os
from typing import Self

from .._errors import Error, explaining
from .._ir.checkpoint import Checkpoint
from .._plugins.registry import Registry, default_registry
from .._storage.location import Location, Place, same_server
from .opening import Opened, Source
from .runs import Choice


class Context:
    """Given to a transform's factory, or to a format's method, that has a parameter named `context`."""

    def __init__(self, registry: Registry | None = None, directory: str | None = None) -> None:
        self.registry = registry or default_registry()
        #: The template that the result must fit, if the user gave one.
        self.like: Checkpoint | None = None
        self._directory = directory  # what relative paths start from
        self._fall_back = True
        self._source: tuple[Source, Opened] | None = None
        self._opened: list[Opened] = []
        self._files: list[Location] = []

    def open(self, place: Place, *, format: str | None = None, step: Choice = None) -> Checkpoint:
        """Open another checkpoint. It counts as an input of the conversion, and is closed with it."""
        source = Source(self._locate(place), format, self)
        return self._adopt(source.open(step, fall_back=self._fall_back)).checkpoint

    def history(self, count: int) -> list[Checkpoint]:
        """The `count` steps before the source's in its run directory, newest first."""
        if self._source is None or (run := self._source[1].run) is None:
            raise Error("the source is one checkpoint, so it has no earlier steps. Name its run directory.")
        source, current = self._source
        now, label = current.checkpoint.metadata.step, current.step and current.step.label
        earlier = [
            step
            for step in run.steps
            if step.label == label and step.number is not None and (now is None or step.number < now)
        ]
        if len(earlier) < count:
            raise Error(f"{source.place} has {len(earlier)} steps before step {now}, not {count}.")
        return [self._adopt(source.open_step(run, step)).checkpoint for step in earlier[:count]]

    def _adopt(self, opened: Opened) -> Opened:
        self._opened.append(opened)
        return opened

    def _file(self, place: Place) -> Location:
        """A file that a transform reads."""
        file = self._locate(place)
        if not file.is_file():
            raise Error(f"cannot read {file}: there is no such file.")
        self._files.append(file)
        return file

    def _locate(self, place: Place) -> Location:
        if isinstance(place, Location):
            return place._fresh()
        if not isinstance(place, str | os.PathLike):
            raise Error(f"a {type(place).__name__} is neither a path nor a URL.")
        text = os.fspath(place)
        if self._directory is not None and "://" not in text and not text.startswith("~"):
            text = os.path.join(self._directory, text)
        near = None if self._source is None else self._source[0].place
        options = near._options if near is not None and same_server(str(near), text) else None
        with explaining("reach", f"{text.partition('://')[0]}://" if "://" in text else repr(text)):
            return Location(text, options, registry=self.registry)

    def _inputs(self) -> list[Location]:
        return [*(opened.location for opened in self._opened), *self._files]

    def _check_unchanged(self) -> None:
        for place in self._inputs():
            place._visit.check_unchanged()

    def _close(self) -> None:
        for place in self._inputs():
            place._visit.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()
