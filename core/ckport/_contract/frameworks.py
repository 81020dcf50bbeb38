"""What a bridge to a framework's live objects implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from .._ir.checkpoint import Checkpoint
from .._ir.paths import Path


class Framework(ABC):
    """Each operation makes its own instance."""

    @abstractmethod
    def expand(self, value: Any, /) -> Any:
        """A lazy `Tensor`, a `Node` or any other stand-in for an object of the framework; else `NotImplemented`."""

    @abstractmethod
    def rebuild(self, like: Any, content: Any, /) -> Any:
        """The inverse: an object such as `like`, from a NumPy array for a `Tensor` or from a dict for a `Node`."""

    @abstractmethod
    def from_numpy(self, array: Any, /) -> Any:
        """The framework's array with the same bits, or else an `Error`. It may keep the memory of `array`."""

    def unfilled(self, template: Checkpoint, /) -> Iterable[Path]:
        """The template's empty containers that are filled only in use. `like` accepts anything there."""
        return ()
