"""A rank's file as a tree of nodes, and checked access to what its trainer has put there."""

from typing import Any

from ckport import Checkpoint, Damaged, Location, Node, Registry

from ...messages import within
from ..pickle import is_count
from ..torch import read_torch


def read_rank(file: Location, registry: Registry) -> Checkpoint:
    """One file of a set, so that an error says which."""
    with within(f"in {file}"):
        return read_torch(file.data(), registry, file=file)


def field(value: Any, *keys: str | int) -> Any:
    """What lies at a path beneath a node; None if nothing does."""
    for key in keys:
        value = value.get(key) if type(value) is Node else None
    return value


def children(value: Any) -> dict[Any, Any]:
    """Those of a container; none for anything else."""
    return value if type(value) is Node else {}


def class_of(value: Any) -> str:
    """The name of an object's class, without its module, which changes between releases."""
    return value.kind.name.rpartition(".")[2] if type(value) is Node else ""


def count_of(value: Any, what: str) -> int:
    if not is_count(value):
        raise Damaged(f"{what} is missing or malformed")
    return int(value)


def counts_of(value: Any, what: str) -> tuple[int, ...]:
    """A shape, or offsets."""
    if type(value) is not Node:
        raise Damaged(f"{what} is missing or malformed")
    return tuple(count_of(each, what) for each in value.values())
