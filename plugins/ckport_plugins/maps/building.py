"""From a plan to the result's recipes. No tensor is read."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ckport import Checkpoint, Error, Leaf, Path, Tensor, note
from ckport.text import some

from ..tensors import zeros
from .arithmetic import Arithmetic
from .fitting import Contribution, Fit, is_second_copy, name_of
from .language.axes import factors_in
from .language.statements import Hint
from .matching import Application, Match
from .sizes import factor_length, offset, term_length


def build(fit: Fit, ckpt: Checkpoint, template: Checkpoint | None, format: str | None) -> Checkpoint:
    """The result. Where the template has a name, the result has it as the same keys.

    `format` is the one that a directory gets, unless the map or the user names another.
    """
    ours = [each for each in fit.values.map.all(Hint) if each.side == "right"]
    said = [(each.keyword, fit.values.evaluate(each.value, each.line)) for each in ours]
    _tell(fit, [text for keyword, text in said if keyword == "note"])
    builder, hints = _Builder(fit), dict(said)
    known = {name_of(path): path for path in template or ()}
    leaves: dict[Path, Leaf] = {
        known.get(name) or _path(name, hints.get("levels")): builder.tensor(name, contributions)
        for name, contributions in fit.results.items()
    }
    for name in fit.kept:
        leaves[fit.paths.get(name, (name,))] = builder.source(name) if name in fit.tensors else ckpt[fit.paths[name]]
    result = ckpt.replace(leaves) if fit.kept else Checkpoint(leaves, metadata=ckpt.metadata)
    if "layout" in hints or not fit.kept:
        properties = {key: value for key, value in ckpt.metadata.properties.items() if key != "layout"}
        result = result.with_metadata(layout=_text(hints.get("layout")), properties=properties)
    return result.with_metadata(format=_text(hints.get("format")) or format)


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _tell(fit: Fit, remarks: list[Any]) -> None:
    if fit.dropped:
        note(f"{fit.values.map.file} has no place for {_listed(fit.dropped)}, which were left out.", loss=True)
    if padded := [*fit.padded, *fit.cut]:  # training leaves more than zeros there
        note(f"The padding of {_listed(padded)} was left out.", loss=True)
    for remark in remarks:
        note(str(remark))


def _listed(names: list[str]) -> str:
    return some(f"'{name}'" for name in names)


def _path(name: str, levels: Any) -> Path:
    """With `levels`, only the last slashes nest."""
    return tuple(name.rsplit("/", levels - 1 if isinstance(levels, int) else -1))


class _Builder:
    def __init__(self, fit: Fit) -> None:
        self._fit, self._arithmetic = fit, Arithmetic(fit)

    def source(self, name: str) -> Tensor:
        return _agreed([(name, self._fit.tensors[name]), *self._fit.aliases.get(name, ())])

    def tensor(self, name: str, contributions: list[Contribution]) -> Tensor:
        copies = [[each] for each in contributions if is_second_copy(each)]
        own = [each for each in contributions if not is_second_copy(each)]
        versions = [own, *copies] if own else copies
        whole = _agreed([(parts[0].application.first.name, self._assembled(name, parts)) for parts in versions])
        return whole.slice(0, 0, self._fit.cut[name]) if name in self._fit.cut else whole

    def _assembled(self, name: str, contributions: list[Contribution]) -> Tensor:
        first = contributions[0]
        shape = first.whole_shape
        blocks = [self._block(each) for each in contributions]
        if len(blocks) == 1 and first.region.shape == first.region.whole_shape:
            return _reshaped(blocks[0], shape)
        dtype = blocks[0].dtype
        if len({block.dtype for block in blocks}) > 1:
            kinds = some(sorted({block.dtype for block in blocks}))
            raise Error(f"'{name}' would be made of tensors of {kinds}", remedy="Cast them to one dtype first.")
        pieces = [
            (each.region.start, block.reshape(each.region.shape))
            for each, block in zip(contributions, blocks, strict=True)
        ]
        pieces += [(cell.start, zeros(dtype, cell.shape)) for cell in first.region.all_cells() if cell.is_padding]
        return Tensor.from_pieces(dtype, first.region.whole_shape, pieces).reshape(shape)

    def _block(self, contribution: Contribution) -> Tensor:
        """The elements that one rule gives, in the result's order."""
        application = contribution.application
        rule, sizes, stacked = application.rule, application.sizes, application.stacked
        members: dict[tuple[int, ...], list[tuple[str, Tensor]]] = {}
        for match in application.matches:
            member = self._cut_out(match, application, contribution.positions)
            members.setdefault(tuple(match.positions[name] for name in stacked), []).append((match.name, member))
        layers = [_agreed(members[at]) for at in itertools.product(*(range(sizes[name]) for name in stacked))]
        block = layers[0] if len(layers) == 1 else Tensor.concat([each.reshape((1, *each.shape)) for each in layers])
        wanted = [name for name in rule.own_names(application.result_axes) if sizes[name] != 1]
        present = [name for name in (*stacked, *rule.own_names(application.source_axes)) if name in wanted]
        if present != wanted:
            block = block.reshape([sizes[name] for name in present]).transpose([present.index(name) for name in wanted])
        return self._arithmetic.applied(rule, block)

    def _cut_out(self, match: Match, application: Application, positions: Mapping[str, int]) -> Tensor:
        """The rule's part of a source tensor, at one position along each axis that is unstacked."""
        rule, sizes, tensor = application.rule, application.sizes, self.source(match.name)
        if rule.left.is_part:
            factors = factors_in(application.source_axes)
            tensor = tensor.reshape([factor_length(factor, sizes) for factor in factors])
            for axis, factor in enumerate(factors):
                start = offset(factor, term := rule.own_term(factor), sizes)
                tensor = tensor.slice(axis, start, start + term_length(term, sizes))
        names = rule.own_names(application.source_axes)
        if unstacked := [name for name in names if name in positions]:
            tensor = tensor.reshape([sizes[name] for name in names])
            for name in unstacked:
                tensor = tensor.slice(names.index(name), positions[name], positions[name] + 1)
        return tensor


def _reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A tensor that is only renamed stays the same object, and so keeps its ties."""
    return tensor if tensor.shape == tuple(shape) else tensor.reshape(shape)


def _agreed(copies: list[tuple[str, Tensor]]) -> Tensor:
    """The first of some tensors that should be equal. Reading it compares them."""
    (name, tensor), others = copies[0], [each for each in copies if each[1] is not copies[0][1]]
    for other_name, other in others:
        differs = f"'{other_name}' should be a copy of '{name}', but differs"
        if (other.dtype, other.shape) != (tensor.dtype, tensor.shape):
            raise Error(f"{differs}: it is {other}, not {tensor}", remedy=_IF_COPIES_DIFFER)
        tensor = Tensor.from_function(partial(_first_if_equal, differs), tensor, other, elementwise=True)
    return tensor


_IF_COPIES_DIFFER = "Drop the one that is wrong or, if the config ties what is not tied, correct it."


def _first_if_equal(differs: str, block: Any, other: Any) -> Any:
    if block.tobytes() != other.tobytes():
        raise Error(differs, remedy=_IF_COPIES_DIFFER)
    return block
