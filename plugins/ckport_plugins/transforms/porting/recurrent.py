"""LSTM, GRU and plain recurrent cells.

torch stacks a cell's gates in `weight_ih` and `weight_hh`, and gives each a bias. Flax has the gates in the same order,
as dense layers of their own or fused, but one bias for each gate, which is the sum of torch's two. The exception is a
GRU's last gate, whose hidden bias is multiplied by the reset gate and must stay apart.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckport import Error, argument, note, quote_path

from ...messages import listed
from ...tensors import zeros
from .fused import Fusions, Part
from .names import Model, Name, pair

_GRU = 3  # gates
_WRAPPER = re.compile(r"cell|\w+Cell_\d+|(RNN|Bidirectional)_\d+|(forward|backward)(_rnn)?")


@dataclass(frozen=True)
class _Cell:
    """A cell of Flax's: its dense layers for the input and for the hidden state, and those of them with a bias."""

    inputs: tuple[str, ...]
    hiddens: tuple[str, ...]
    biased: tuple[str, ...] = ()
    gates: int = 0
    module: Name = ()

    @property
    def is_backward(self) -> bool:
        return any("backward" in part for part in self.module)

    @property
    def owner(self) -> Name:
        """Its name without the modules that Flax wraps round a cell."""
        return tuple(part for part in self.module if not _WRAPPER.fullmatch(part))


#: Linen's cells by their number of gates; NNX spells two more.
_LINEN = {
    4: _Cell(("ii", "if", "ig", "io"), ("hi", "hf", "hg", "ho"), ("hi", "hf", "hg", "ho"), 4),
    3: _Cell(("ir", "iz", "in"), ("hr", "hz", "hn"), ("ir", "iz", "in", "hn"), 3),
    1: _Cell(("i",), ("h",), ("i",), 1),
}
_SPELLINGS = (*_LINEN.values(), replace(_LINEN[4], inputs=("ii", "if_", "ig", "io")), _Cell(("dense_i",), ("dense_h",)))


@dataclass(frozen=True)
class _TorchCell:
    module: Name
    layer: int | None  # None in an LSTMCell or GRUCell
    is_backward: bool
    gates: int

    def name(self, stem: str) -> Name:
        suffix = "" if self.layer is None else f"_l{self.layer}"
        direction = "_reverse" if self.is_backward else ""
        return (*self.module, stem + suffix + direction)


def recurrent(torch: Model, flax: Model | None) -> Fusions:
    """What torch's cells become. One that the Flax model has under another name is still laid out as Flax's are."""
    if flax is None:
        if found := [torch.paths[name] for name in torch.tensors if name[-1].startswith("weight_hh")]:
            note(f"Left {listed(found, 1)} as torch has it: only a template ({argument('like')}) names Flax's cell.")
        return {}
    if any(name[-1].startswith("weight_hh") for name in flax.tensors):
        return {}  # a model that keeps torch's own parameters
    ours, theirs = list(_torch_cells(torch)), list(_flax_cells(flax))
    pairs = _paired(ours, theirs)
    for own, other in pairs.items():
        if own.layer == 1 and any(re.fullmatch(r"[A-Z]\w*_\d+", part) for part in other.module):
            note(
                f"Took '{'/'.join(other.module)}' for the second layer of '{'.'.join(own.module)}', and so on. Linen "
                "numbers modules in the order in which they are made, so they must be applied in that order too."
            )
    fusions: dict[Name, list[Part | None]] = {}
    for cell in ours:
        spelling = next((each for each in theirs if each.gates == cell.gates), _LINEN[cell.gates])
        fusions |= _fusions(cell, pairs.get(cell) or replace(spelling, module=_flax_module(cell, ours)))
    return fusions


def with_biases(torch: Model, fusions: Fusions) -> Model:
    """With zeros for the biases of a cell that was made with bias=False. Flax's cells always have some."""
    tensors, paths = dict(torch.tensors), dict(torch.paths)
    for name in (name for name in fusions if name not in tensors):
        weight = (*name[:-1], name[-1].replace("bias", "weight"))
        tensors[name] = zeros(tensors[weight].dtype, tensors[weight].shape[:1])
        paths[name] = paths[weight]
    return Model(tensors, paths)


def _flax_module(cell: _TorchCell, cells: list[_TorchCell]) -> Name:
    """Where Flax's RNN and Bidirectional would keep it."""
    if cell.layer is None:
        return cell.module
    siblings = [each for each in cells if each.module == cell.module]
    layer = ["layers", str(cell.layer)] if any(each.layer for each in siblings) else []
    is_bidirectional = any(each.is_backward for each in siblings)
    direction = ["backward_rnn" if cell.is_backward else "forward_rnn"] if is_bidirectional else []
    return (*cell.module, *layer, *direction, "cell")


def _torch_cells(torch: Model) -> Iterator[_TorchCell]:
    for name, tensor in torch.tensors.items():
        if re.fullmatch(r"weight_hr_l\d+", name[-1]):
            raise Error(
                f"{quote_path(torch.paths[name])} is an LSTM's projection, which Flax's cells do not have",
                remedy="Write a map for this model.",
            )
        found = re.fullmatch(r"weight_hh(?:_l(\d+)(_reverse)?)?", name[-1])
        if found and (gates := _gates(tensor.shape)):
            cell = _TorchCell(name[:-1], None if found[1] is None else int(found[1]), bool(found[2]), gates)
            if cell.name("weight_ih") in torch.tensors:
                yield cell


def _flax_cells(flax: Model) -> Iterator[_Cell]:
    for name, tensor in flax.tensors.items():
        for cell in (each for each in _SPELLINGS if name[-2:] == (each.hiddens[0], "kernel")):
            module, layers = name[:-2], cell.inputs + cell.hiddens
            gates = len(cell.hiddens) * _gates(tensor.shape[::-1])
            if gates in _LINEN and all((*module, layer, "kernel") in flax.tensors for layer in layers):
                biased = tuple(layer for layer in layers if (*module, layer, "bias") in flax.tensors)
                yield replace(cell, module=module, gates=gates, biased=biased)


def _gates(shape: tuple[int, ...]) -> int:
    """How many square matrices a hidden weight of torch's is made of, or 0."""
    return next((gates for gates in _LINEN if len(shape) == 2 and shape[0] == gates * shape[1]), 0)


def _paired(ours: list[_TorchCell], theirs: list[_Cell]) -> dict[_TorchCell, _Cell]:
    """By name; or, where torch has one module of a kind, by the numbers that Flax's cells of that kind have."""
    pairs: dict[_TorchCell, _Cell] = {}
    for kind in {(cell.gates, cell.is_backward) for cell in ours}:
        left = [cell for cell in ours if (cell.gates, cell.is_backward) == kind]
        right = sorted((cell for cell in theirs if (cell.gates, cell.is_backward) == kind), key=_numbers)
        owners = {cell.owner: [each for each in right if each.owner == cell.owner] for cell in right}
        numbered = {
            (*owner, str(layer)) if cells[1:] else owner: cell
            for owner, cells in owners.items()
            for layer, cell in enumerate(cells)
        }
        deep = {cell.module for cell in left if cell.layer}
        names = {(*cell.module, str(cell.layer)) if cell.module in deep else cell.module: cell for cell in left}
        found = pair(names, {name: name for name in numbered})
        pairs |= {names[own]: numbered[other] for own, other in found.items()}
        series = {re.sub(r"\d+", "", "/".join(cell.module)) for cell in right}
        if not found and len(left) == len(right) and len(series) == len({cell.module for cell in left}) == 1:
            pairs |= zip(sorted(left, key=lambda cell: cell.layer or 0), right, strict=True)
    return pairs


def _numbers(cell: _Cell) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", "/".join(cell.module))]


def _fusions(ours: _TorchCell, theirs: _Cell) -> Fusions:
    def part(layers: tuple[str, ...], gate: int, leaf: str) -> Part | None:
        layer, slot = (layers[gate], 0) if layers[1:] else (layers[0], gate)
        return Part((*theirs.module, layer, leaf), slot) if leaf == "weight" or layer in theirs.biased else None

    gates = range(ours.gates)
    fusions = {
        ours.name("weight_ih"): [part(theirs.inputs, gate, "weight") for gate in gates],
        ours.name("weight_hh"): [part(theirs.hiddens, gate, "weight") for gate in gates],
    }
    biases = [(part(theirs.inputs, gate, "bias"), part(theirs.hiddens, gate, "bias")) for gate in gates]
    if not all(own or other for own, other in biases):
        return fusions
    hidden = [other or own for own, other in biases]
    if ours.gates == _GRU:
        hidden[-1] = biases[-1][1]
    return fusions | {ours.name("bias_ih"): [own or other for own, other in biases], ours.name("bias_hh"): hidden}
