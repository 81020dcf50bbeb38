"""What stays uncertain when it is known which tensors belong together: how their elements do."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from .candidates import Match, Names
from .choosing import words_of
from .rules import Factor, Option, Rule
from .variants import by_groups, merged_otherwise, rotary, swapped
from .words import is_fused

#: A doubt, and the options that it adds.
Doubt = tuple[str, Sequence[Option]]

_USUAL_HEADS = (128, 64)


def doubt_layouts(matches: Sequence[Match], names: Names, head_dim: int | None) -> None:
    model = _Model(matches, names, head_dim)
    found = {match: list(model.doubts(match)) for match in matches if not match.is_proven}
    for match, doubts in found.items():
        match.doubts += [text for text, _ in doubts]
        match.options = [*match.options, *(option for _, options in doubts for option in options)]


class _Model:
    """What the matches together say about the model."""

    def __init__(self, matches: Sequence[Match], names: Names, head_dim: int | None) -> None:
        self._matches, self._names, self._head_dim = matches, names, head_dim
        self._words = {match: words_of(match.series, names) for match in matches}
        self._rules = {match: match.options[0][0] for match in matches}
        self._sizes = Counter(size for rule in self._rules.values() for size in {f.size for f in _stored(rule)})

    def doubts(self, match: Match) -> Iterator[Doubt]:
        rule, words = self._rules[match], self._words[match]
        if match.starts_alike or self._are_mostly_proven:
            yield "Some values of the two checkpoints are equal, but not those that this rule pairs.", []
        if self._is_copy(match):
            return
        if match.options[1:]:
            yield "Axes of one size could be either way round.", []
        if match.is_fusion:
            yield self._fusion(match)
        elif any(is_fused(self._names[each]) for each in match.series) and not self._ends_alike(match):
            yield "Both hold several parts, perhaps in different orders.", self._fused_by_heads(rule)
        if any(len(axis.factors) > 2 for view in rule.views for axis in view.axes):
            yield "The merged axes may be in another order.", [(each,) for each in merged_otherwise(rule)]
        if not _count_alike(rule):
            yield "The two sides number their layers differently.", []
        if words & {"query", "key"} and self._may_be_rotary(match):
            yield from self._rotary(match)
        if self._may_be_gemma:
            yield from self._arithmetic(match)
        yield from self._convolution(rule)

    @cached_property
    def _are_mostly_proven(self) -> bool:
        return 2 * sum(match.is_proven for match in self._matches) > len(self._matches)

    @cached_property
    def _have_one_convention(self) -> bool:
        """Whether no tensors of one name are transposed, as those of GPT-2 and of nanoGPT are."""
        named_alike = (match for match in self._matches if self._is_named_alike(match))
        return all(match.sources[0].shape == match.targets[0].shape for match in named_alike)

    def _is_named_alike(self, match: Match) -> bool:
        """But for a prefix."""
        ours, theirs = (reversed(self._names[each[0]].parts) for each in (match.sources, match.targets))
        return not match.is_fusion and all(a == b for a, b in zip(ours, theirs, strict=False))

    def _is_copy(self, match: Match) -> bool:
        """Whether both sides follow one naming here, so that nothing needs to move."""
        if not self._is_named_alike(match) or not self._have_one_convention:
            return False
        match.options = [each for each in match.options if each[0].source.axes == each[0].target.axes] or match.options
        return len(match.options) == 1 and _count_alike(match.options[0][0])

    def _ends_alike(self, match: Match) -> bool:
        source, target = (self._names[each].module[-2:] for each in match.series)
        return source == target and not self._words[match] & {"lstm", "gru"}

    def _fusion(self, match: Match) -> Doubt:
        option = match.options[0]
        rows = min(axis.length for rule in option for view in rule.views for axis in view.axes if axis.is_stretch)
        head_dim = self._head_size(rows) if "key" in self._words[match] else None
        grouped = by_groups(option, rows // head_dim) if head_dim and rows > head_dim else []
        return f"The parts may be in another order{', or alternate head by head' * bool(grouped)}.", grouped

    def _fused_by_heads(self, rule: Rule) -> list[Option]:
        rows = max(_stored(rule), key=lambda factor: factor.size, default=Factor(1))
        if rows.size % 3 or not (head_dim := self._head_size(rows.size // 3)) or rows.size == 3 * head_dim:
            return []
        part, heads = Factor(3, "part"), Factor(rows.size // 3 // head_dim, "heads")
        orders = ((part, heads), (heads, part))
        return [(swapped(rule, rows, (Factor(1), *order, Factor(head_dim, "head_dim"))),) for order in orders]

    def _may_be_rotary(self, match: Match) -> bool:
        """Unless it belongs to a model that has a table of positions. A vision tower's is of no use to the text."""
        widths = {(size // parts,) for each in match.series for size in each.shape for parts in (1, 3)}
        vision = {"vision", "visual", "img"}
        return not any(
            words & vision == self._words[match] & vision
            and ("relative" in words or (other.sources[0].shape[-1:] in widths))
            for other, words in self._positions.items()
        )

    @cached_property
    def _positions(self) -> dict[Match, frozenset[str]]:
        return {match: words for match, words in self._words.items() if words & {"position", "relative"}}

    def _rotary(self, match: Match) -> Iterator[Doubt]:
        text = "With RoPE, models differ in which features of a head they pair."
        rule = self._rules[match]
        if match.is_fusion or not _stored(rule):
            yield text, []
            return
        rows, is_split = self._outputs(rule), any(axis.factors[1:] for view in rule.views for axis in view.axes)
        head_dim = rows.size if is_split or "norm" in self._words[match] else self._head_size(rows.size)
        can_pair = head_dim is not None and head_dim > 2 and head_dim % 2 == 0
        yield text, [(each,) for each in rotary(rule, rows, head_dim)] if head_dim and can_pair else []
        if head_dim and "query" in self._words[match] and "norm" not in self._words[match]:
            scaled = [(replace(rule, times=head_dim**power),) for power in (-0.5, 0.5)]
            yield "Some, such as MaxText's, also store the query times attention's scale.", scaled

    def _outputs(self, rule: Rule) -> Factor:
        """The factor that counts a projection's outputs, or those of each head."""
        for axis in (axis for view in rule.views for axis in view.axes if axis.factors[1:]):
            return axis.factors[-1]
        as_torch = next((view for view in rule.views if self._names[view.series].parts[-1] == "weight"), None)
        stored = _stored(rule)
        usual = [factor for factor in as_torch.factors if factor in stored] if as_torch else stored[::-1]
        return min(usual, key=lambda factor: factor.size == self._width)

    @cached_property
    def _width(self) -> int:
        return max(self._sizes, key=self._sizes.__getitem__, default=0)

    def _head_size(self, rows: int) -> int | None:
        """What the config, a norm or another tensor's shape says, or else a guess."""
        known = [self._head_dim]
        for match, rule in self._rules.items():
            if self._words[match] & {"query", "key", "value"}:
                known += [axis.factors[-1].size for view in rule.views for axis in view.axes if axis.factors[1:]]
                known += [factor.size for factor in _stored(rule) if "norm" in self._words[match]]
        return next((size for size in (*known, *_USUAL_HEADS, rows // 2) if size and rows % size == 0), None)

    @cached_property
    def _may_be_gemma(self) -> bool:
        """Whether it has RoPE, and either no head of its own or norms on both sides of attention and of the MLP."""
        if not any("query" in words and self._may_be_rotary(match) for match, words in self._words.items()):
            return False
        tables = [match.sources[0].size for match, words in self._words.items() if "embedding" in words]
        sizes = Counter(match.sources[0].size for match in self._matches)
        norms = Counter(match.sources[0].size for match in self._matches if self._is_rms_norm(match))
        return not any(sizes[size] > 1 for size in tables) or max(norms.values(), default=0) >= 4

    def _is_rms_norm(self, match: Match) -> bool:
        has_bias = all(self._names[each].company.count(each.size) > 1 for each in match.series)
        return len(_stored(self._rules[match])) == 1 and "bias" not in self._words[match] and not has_bias

    def _arithmetic(self, match: Match) -> Iterator[Doubt]:
        rule = self._rules[match]
        if self._is_rms_norm(match) and not match.is_fusion:
            shifted = [(replace(rule, plus=each),) for each in (1, -1)]
            yield "Gemma's norms add 1 to their scale, and some codebases store it with the 1 added.", shifted
        elif "embedding" in self._words[match] and not match.is_fusion:
            scaled = [(replace(rule, times=self._width**power),) for power in (0.5, -0.5)]
            yield "Gemma scales its embedding, and some codebases store it scaled.", scaled

    def _convolution(self, rule: Rule) -> Iterator[Doubt]:
        if (kernel := _kernel(rule)) and not kernel.swaps_channels:
            yield "If this is a transposed convolution, it must also be flipped in space, as torch-to-flax does.", []
        factors = _stored(rule)
        for inputs in factors if len(factors) == 2 else ():
            channels = max((size for size in self._channels if inputs.size % size == 0), default=inputs.size)
            # Where another tensor has that size too, it is some layer's output.
            if channels < inputs.size and self._sizes[inputs.size] == 1:
                first, second = Factor(channels, "channels"), Factor(inputs.size // channels, "positions")
                orders = ((first, second), (second, first))
                options = [(swapped(rule, inputs, (Factor(1), *order, Factor(1))),) for order in orders]
                yield "After a flattened convolution, one side has the channels first and the other last.", options

    @cached_property
    def _channels(self) -> set[int]:
        """The outputs of the convolutions that have the channels first on one side, and last on the other."""
        return {kernel.outputs for rule in self._rules.values() if (kernel := _kernel(rule)) and kernel.outputs > 1}


class _Kernel(NamedTuple):
    outputs: int
    swaps_channels: bool


def _kernel(rule: Rule) -> _Kernel | None:
    """If one side is a convolution's (out, in, …) and the other its (…, in, out) or (…, out, in)."""
    ours, theirs = ([axis.factors for axis in view.stored] for view in rule.views)
    for torch, flax in ((ours, theirs), (theirs, ours)):
        if torch[2:] and torch[2:] == flax[:-2] and torch != flax:
            return _Kernel(math.prod(factor.size for factor in torch[0]), flax[-2:] == torch[1::-1])
    return None


def _stored(rule: Rule) -> list[Factor]:
    """The factors of one layer's tensor."""
    indices = {*rule.source.indices, *rule.target.indices}
    return [factor for factor in rule.source.factors if factor not in indices]


def _count_alike(rule: Rule) -> bool:
    """Whether layers are numbered from 0 or 1 without gaps, or else in the same way on both."""
    numbers = [[int(number) for number in each] for view in rule.views for each in view.series.numbers]
    in_a_row = all(each[-1] - each[0] + 1 == len(each) and each[0] <= 1 for each in numbers)
    return in_a_row or rule.source.series.numbers == rule.target.series.numbers
