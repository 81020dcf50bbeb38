"""What stays uncertain when it is known which tensors belong together: how their elements do."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from .candidates import Match, Names
from .model import Model, count_alike, kernel_of
from .rules import Factor, Option, Rule
from .variants import by_groups, merged_otherwise, rotary, swapped

#: A doubt, and the options that it adds.
Doubt = tuple[str, Sequence[Option]]


def doubt_layouts(matches: Sequence[Match], names: Names, head_dim: int | None) -> None:
    model = Model(matches, names, head_dim)
    found = {match: list(_doubts(model, match)) for match in matches if not match.is_proven}
    for match, doubts in found.items():
        match.doubts += [text for text, _ in doubts]
        match.options = [*match.options, *(option for _, options in doubts for option in options)]


def _doubts(model: Model, match: Match) -> Iterator[Doubt]:
    rule, words = model.rules[match], model.words[match]
    if match.starts_alike or model.are_mostly_proven:
        yield "Some values of the two checkpoints are equal, but not those that this rule pairs.", []
    if model.is_copy(match):
        return
    if match.options[1:]:
        yield "Axes of one size could be either way round.", []
    if match.is_fusion:
        yield _fusion(model, match)
    elif model.may_differ_in_parts(match):
        yield "Both may hold several parts, in different orders.", _fused_by_heads(model, rule)
    if rule.heads[2:] and not match.is_fusion:
        yield "The merged axes may be in another order.", [(each,) for each in merged_otherwise(rule)]
    if not count_alike(rule):
        yield "The two sides number their layers differently.", []
    if words & {"query", "key"} and model.may_be_rotary(match):
        yield from _rotary(model, match)
    if model.may_be_gemma:
        yield from _arithmetic(model, match)
    if "conv" in words or words.isdisjoint(("attention", "mlp")):
        yield from _convolution(model, rule)


def _fusion(model: Model, match: Match) -> Doubt:
    option = match.options[0]
    rows = min(rule.stretch.length for rule in option)
    head_dim = model.head_size(rows) if "key" in model.words[match] else None
    grouped = by_groups(option, rows // head_dim) if head_dim and rows > head_dim else []
    return f"The parts may be in another order{', or alternate head by head' * bool(grouped)}.", grouped


def _fused_by_heads(model: Model, rule: Rule) -> list[Option]:
    rows = max(rule.features, key=lambda factor: factor.size, default=Factor(1))
    if rows.size % 3 or not (head_dim := model.head_size(rows.size // 3)) or rows.size == 3 * head_dim:
        return []
    part, heads = Factor(3, "part"), Factor(rows.size // 3 // head_dim, "heads")
    orders = ((part, heads), (heads, part))
    return [(swapped(rule, rows, (Factor(1), *order, Factor(head_dim, "head_dim"))),) for order in orders]


def _rotary(model: Model, match: Match) -> Iterator[Doubt]:
    text = "With RoPE, models differ in which features of a head they pair."
    rule = model.rules[match]
    if match.is_fusion or not rule.features:
        yield text, []
        return
    rows = model.outputs(rule)
    head_dim = rows.size if rule.heads or "norm" in model.words[match] else model.head_size(rows.size)
    if head_dim and head_dim > 2 and head_dim % 2 == 0:
        paired = [(each,) for each in rotary(rule, rows, head_dim)]
        yield f"{text} The alternatives are for heads of {head_dim}.", paired
    else:
        yield text, []
    if head_dim and "query" in model.words[match] and "norm" not in model.words[match]:
        scaled = [(replace(rule, times=head_dim**power),) for power in (-0.5, 0.5)]
        yield "MaxText also scales the query.", scaled


def _arithmetic(model: Model, match: Match) -> Iterator[Doubt]:
    rule = model.rules[match]
    if model.is_rms_norm(match) and not match.is_fusion:
        shifted = [(replace(rule, plus=each),) for each in (1, -1)]
        yield "Some store Gemma's norms with 1 added.", shifted
    elif "embedding" in model.words[match] and not match.is_fusion:
        scaled = [(replace(rule, times=model.width**power),) for power in (0.5, -0.5)]
        yield "Some store Gemma's embedding scaled.", scaled


def _convolution(model: Model, rule: Rule) -> Iterator[Doubt]:
    if (kernel := kernel_of(rule)) and not kernel.swaps_channels and rule.features[2:]:
        yield "If this is a transposed convolution, it must also be flipped in space, as torch-to-flax does.", []
    factors = rule.features
    for inputs in factors if len(factors) == 2 else ():
        channels = max((size for size in model.channels if inputs.size % size == 0), default=inputs.size)
        # Where another tensor has that size too, it is some layer's output.
        if channels < inputs.size and model.sizes[inputs.size] == 1:
            first, second = Factor(channels, "channels"), Factor(inputs.size // channels, "positions")
            orders = ((first, second), (second, first))
            options = [(swapped(rule, inputs, (Factor(1), *order, Factor(1))),) for order in orders]
            yield "After a flattened convolution, one side has the channels first and the other last.", options
