"""What a scheme is given, and what it finds."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckport import Checkpoint, Error, Path, Tensor, quote_path


@dataclass(frozen=True)
class Weight:
    path: Path
    values: Tensor | None  # as float32; None if they cannot be had
    parts: tuple[Path, ...]  # the leaves that it replaces
    extras: Mapping[Path, Tensor] = field(default_factory=dict)  # what was packed with it, such as a bias


#: A model's `quantization_config`; empty if it has none.
Settings = Mapping[str, Any]
Scheme = Callable[[Checkpoint, Settings], Iterator[Weight]]


def name_of(path: Path) -> str:
    """Its last word, whether the path is nested or one flat name."""
    return str(path[-1]).rpartition(".")[2] if path else ""


def beside(path: Path, name: str) -> Path:
    """The path with another last word."""
    return (*path[:-1], str(path[-1]).removesuffix(name_of(path)) + name)


def needed(ckpt: Checkpoint, path: Path) -> Tensor:
    if path not in ckpt.tensors:
        remedy = "Dequantize the whole model, before any transform that drops or renames tensors."
        raise Error(f"it needs {quote_path(path)}, which is missing", remedy=remedy)
    return ckpt.tensors[path]


def misfit(scheme: str, **tensors: Tensor | None) -> Error:
    shapes = ", ".join(f"{name} {tensor}" for name, tensor in tensors.items() if tensor is not None)
    remedy = "Dequantize before any transform that changes them, and check the model's quantization_config."
    return Error(f"these do not fit together as {scheme}: {shapes}", remedy=remedy)
