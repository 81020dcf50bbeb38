"""What the matches together say about the model: its width and heads, whether it has RoPE, what it fuses."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from .candidates import Match, Names
from .choosing import words_of
from .rules import Factor, Rule
from .series import Series
from .words import is_fused

_USUAL_HEADS = (128, 64)


class Model:
    def __init__(self, matches: Sequence[Match], names: Names, head_dim: int | None) -> None:
        self._matches, self._names, self._head_dim = matches, names, head_dim
        self.words = {match: words_of(match.series, names) for match in matches}
        self.rules = {match: match.options[0][0] for match in matches}
        self.sizes = Counter(size for rule in self.rules.values() for size in {f.size for f in rule.features})

    @cached_property
    def are_mostly_proven(self) -> bool:
        return 2 * sum(match.is_proven for match in self._matches) > len(self._matches)

    @cached_property
    def _have_one_lineage(self) -> bool:
        """Whether most modules have the same names on both sides, as in a port that kept them."""
        return 2 * sum(map(self._has_one_module, self._matches)) > len(self._matches)

    @cached_property
    def _have_one_convention(self) -> bool:
        """Whether no tensors of one name are transposed either, as those of GPT-2 and of nanoGPT are."""
        named_alike = filter(self._has_one_name, self._matches)
        return self._have_one_lineage and all(each.sources[0].shape == each.targets[0].shape for each in named_alike)

    def _has_one_module(self, match: Match) -> bool:
        """But for a prefix."""
        ours, theirs = (self._names[side[0]].module for side in (match.sources, match.targets))
        shared = min(len(ours), len(theirs))
        return not match.is_fusion and ours[len(ours) - shared :] == theirs[len(theirs) - shared :]

    def _has_one_name(self, match: Match) -> bool:
        return self._has_one_module(match) and len({self._names[each].parts[-1] for each in match.series}) == 1

    def is_copy(self, match: Match) -> bool:
        """Whether both sides follow one naming here, so that nothing needs to move."""
        if not self._have_one_convention or not self._has_one_name(match):
            return False
        match.options = [each for each in match.options if each[0].source.axes == each[0].target.axes] or match.options
        return len(match.options) == 1 and count_alike(match.options[0][0])

    @cached_property
    def _fused(self) -> set[Series]:
        """The source's matrices with an axis that no other matrix has, or that are two or three times their sibling."""
        matrices = {rule.source.series: rule for rule in self.rules.values() if rule.features[1:]}
        lengths = Counter(length for each in matrices for length in set(each.shape))
        lengths.update(length for rule in matrices.values() for length in set(rule.target.series.shape))
        families: dict[tuple[str, ...], list[int]] = {}
        for each in matrices:
            families.setdefault(self._names[each].module[:-1], []).append(each.size)
        fused = set()
        for each, rule in matrices.items():
            name, words = self._names[each], words_of([view.series for view in rule.views], self._names)
            is_convolution = kernel_of(rule) and len(rule.source.stored) > 3  # with three axes it may be a stack
            if not name.module[1:] or words & {"embedding", "head"} or is_convolution:
                continue
            siblings = families[name.module[:-1]]
            is_multiple = siblings.count(each.size) == 1 and any(each.size in (2 * s, 3 * s) for s in siblings)
            if is_multiple or any(lengths[length] <= 2 and length > self.width for length in each.shape):
                fused.add(each)
        return fused

    def may_differ_in_parts(self, match: Match) -> bool:
        """Whether both sides hold several layers in one tensor, and nothing says that they do it alike."""
        names = [self._names[each] for each in match.series]
        if self._have_one_lineage and self._has_one_module(match) and not self.words[match] & {"lstm", "gru"}:
            return False
        is_its_bias = "bias" in names[0].words and any(self._names[s].module == names[0].module for s in self._fused)
        return any(map(is_fused, names)) or match.sources[0] in self._fused or is_its_bias

    def may_be_rotary(self, match: Match) -> bool:
        """Unless it belongs to a model that has a table of positions. A vision tower's is of no use to the text."""
        widths = {(size // parts,) for each in match.series for size in each.shape for parts in (1, 3)}
        vision = {"vision", "visual", "img"}
        return not any(
            words & vision == self.words[match] & vision
            and ("relative" in words or (other.sources[0].shape[-1:] in widths))
            for other, words in self._positions.items()
        )

    @cached_property
    def _positions(self) -> dict[Match, frozenset[str]]:
        return {match: words for match, words in self.words.items() if words & {"position", "relative"}}

    def outputs(self, rule: Rule) -> Factor:
        """The factor that counts a projection's outputs, or those of each head."""
        if rule.heads:
            return rule.heads[-1]
        as_torch = next((view for view in rule.views if self._names[view.series].parts[-1] == "weight"), None)
        stored = rule.features
        usual = [factor for factor in as_torch.factors if factor in stored] if as_torch else stored[::-1]
        return min(usual, key=lambda factor: factor.size == self.width)

    @cached_property
    def width(self) -> int:
        return max(self.sizes, key=self.sizes.__getitem__, default=0)

    def head_size(self, rows: int) -> int | None:
        return next((size for size in self._head_sizes if size and rows % size == 0), None)

    @cached_property
    def _head_sizes(self) -> list[int | None]:
        """What the config, a norm or another tensor's shape says, and then guesses."""
        known, outputs = [self._head_dim], []
        for match, rule in self.rules.items():
            if self.words[match] & {"query", "key", "value"} and rule.features:
                known += [factor.size for factor in rule.heads[-1:]]
                known += [rule.features[-1].size] if "norm" in self.words[match] else []
                outputs.append(self.outputs(rule).size)
        return [*known, *_USUAL_HEADS, math.gcd(*outputs)]

    @cached_property
    def may_be_gemma(self) -> bool:
        """Whether it has RoPE, and either no head of its own or norms on both sides of attention and of the MLP."""
        if not any("query" in words and self.may_be_rotary(match) for match, words in self.words.items()):
            return False
        tables = [match.sources[0].size for match, words in self.words.items() if "embedding" in words]
        sizes = Counter(match.sources[0].size for match in self._matches if not self.rules[match].is_replicated)
        norms = Counter(match.sources[0].size for match in self._matches if self.is_rms_norm(match))
        return not any(sizes[size] > 1 for size in tables) or max(norms.values(), default=0) >= 4

    def is_rms_norm(self, match: Match) -> bool:
        has_bias = all(self._names[each].company.count(each.size) > 1 for each in match.series)
        is_vector = len(self.rules[match].features) == 1 or "norm" in self.words[match]
        return is_vector and "bias" not in self.words[match] and not has_bias

    @cached_property
    def channels(self) -> set[int]:
        """The outputs of the convolutions that have the channels first on one side, and last on the other."""
        return {kernel.outputs for rule in self.rules.values() if (kernel := kernel_of(rule)) and kernel.outputs > 1}


class Kernel(NamedTuple):
    outputs: int
    swaps_channels: bool


def kernel_of(rule: Rule) -> Kernel | None:
    """If one side is a convolution's (out, in, …) and the other its (…, in, out) or (…, out, in)."""
    ours, theirs = ([axis.factors for axis in view.stored] for view in rule.views)
    for torch, flax in ((ours, theirs), (theirs, ours)):
        if torch[2:] and torch[2:] == flax[:-2] and torch != flax:
            return Kernel(math.prod(factor.size for factor in torch[0]), flax[-2:] == torch[1::-1])
    return None


def count_alike(rule: Rule) -> bool:
    """Whether layers are numbered from 0 or 1 without gaps, or else in the same way on both."""
    numbers = [[int(number) for number in each] for view in rule.views for each in view.series.numbers]
    in_a_row = all(each[-1] - each[0] + 1 == len(each) and each[0] <= 1 for each in numbers)
    return in_a_row or rule.source.series.numbers == rule.target.series.numbers
