"""Layers that are one module in torch and several dense layers in Flax, as attention and recurrent cells are."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckport import Error, Tensor, note, quote_path

from ...messages import listed
from ...tensors import zeros
from .names import Model, Name


class Part(NamedTuple):
    """Where some rows of a torch tensor belong: in which dense layer's `weight` or `bias`, and at which position."""

    name: Name
    slot: int = 0


#: For each tensor of torch's, where its equal parts belong. Biases that share a place are summed; None has no place.
Fusions = Mapping[Name, list[Part | None]]


def split(torch: Model, fusions: Fusions, *, is_template: bool = False) -> Model:
    """The model with a Linear for each dense layer of Flax's."""
    terms: dict[Name, dict[int, list[Tensor]]] = {}
    paths = {name: path for name, path in torch.paths.items() if name not in fusions}
    for name, parts in fusions.items():
        tensor = torch.tensors[name]
        if not tensor.shape or tensor.shape[0] % len(parts):
            raise Error(f"{quote_path(torch.paths[name])} is {tensor}, which does not have {len(parts)} equal parts.")
        rows = tensor.shape[0] // len(parts)
        for position, part in enumerate(parts):
            piece = tensor.slice(0, position * rows, (position + 1) * rows)
            if part is not None:
                terms.setdefault(part.name, {}).setdefault(part.slot, []).append(piece)
                paths.setdefault(part.name, torch.paths[name])
            elif not is_template and piece.numpy().any():
                raise Error(
                    f"the template's GRU has no place for the last third of {quote_path(torch.paths[name])}, which the "
                    "reset gate multiplies, so it cannot be added to the other bias",
                    remedy="Give the cell's `dense_h` a bias, or use Linen's GRUCell.",
                )
    if not is_template and (summed := _sharing_a_place(fusions)):
        names = listed([torch.paths[name] for name in summed], 1)
        note(f"Added {names} to the cell's other bias: Flax has one for each gate.")
    made = {name: Tensor.concat([_sum(*slots[slot]) for slot in sorted(slots)]) for name, slots in terms.items()}
    return Model({name: made.get(name) or torch.tensors[name] for name in paths}, paths)


def join(tensors: Mapping[Name, Tensor], fusions: Fusions) -> dict[Name, Tensor]:
    """The way back. Where two biases were summed, the first gets the sum and the second zeros."""
    slots = Counter(part.name for part in {part for parts in fusions.values() for part in parts if part})
    joined, used = dict(tensors), set[Part]()
    for name, parts in fusions.items():
        if any(part and part.name not in tensors for part in parts):
            continue  # the template's check names what is missing
        pieces: list[Tensor] = []
        for part in parts:
            if part is None:
                pieces.append(zeros(pieces[-1].dtype, pieces[-1].shape))
                continue
            whole = tensors[part.name]
            rows = whole.shape[0] // slots[part.name]
            piece = whole.slice(0, part.slot * rows, (part.slot + 1) * rows)
            pieces.append(zeros(piece.dtype, piece.shape) if part in used else piece)
            used.add(part)
            joined.pop(part.name, None)
        joined[name] = Tensor.concat(pieces)
    if summed := [(".".join(name),) for name in _sharing_a_place(fusions)]:
        note(f"Flax has one bias for each gate, where torch adds two, so {listed(summed, 1)} got zeros for the second.")
    return joined


def dense_layers(fusions: Fusions) -> set[Name]:
    """The names that `split` makes."""
    return {part.name for parts in fusions.values() for part in parts if part}


def _sharing_a_place(fusions: Fusions) -> list[Name]:
    first: dict[Part, Name] = {}
    return [name for name, parts in fusions.items() if {first.setdefault(p, name) for p in parts if p} - {name}]


def _sum(first: Tensor, second: Tensor | None = None) -> Tensor:
    return first if second is None else Tensor.from_function(_add, first, second, elementwise=True)


def _add(first: Any, second: Any) -> Any:
    import numpy as np

    return np.where(second == 0, first, first + second)  # adding 0.0 would change the bits of -0.0
