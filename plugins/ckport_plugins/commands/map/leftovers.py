"""What only one side has: training state and buffers, ties, and tensors without a partner."""

import re
from collections.abc import Mapping
from dataclasses import replace

from ckport import Path, Tensor

from ...matching import Match, Pairing, Series, name_of, plain_options
from .spelling import escaped

_SAME_ENDING = 3  # parts of a name. Keras stores a shared layer again under each layer that uses it
_STATE = (
    r"opt_state|optimizer_states?|optimizer[./]state|param_states|optimizer_state_dict|adam_[mv]|Adam(_1)?|Momentum"
    r"|exp_avg(_sq)?|\.?OPTIMIZER_SLOT|global_step|beta[12]_power|num_batches_tracked"
)
_BUFFERS = r"inv_freq|position_ids|masked_bias|rope[./]freqs|rope_freqs[./]weight"
#: What is no part of a model's weights, by the statement that leaves it out. `drop` reports a loss.
_NOT_WEIGHTS = {
    keyword: re.compile(rf"(?<![^./])(?:{words})(?![^./])")
    for keyword, words in (("drop", _STATE), ("ignore", _BUFFERS))
}


def set_aside(
    tensors: Mapping[Path, Tensor], others: Mapping[Path, Tensor]
) -> tuple[dict[Path, Tensor], list[tuple[str, str]]]:
    """The tensors to pair, and statements for the rest: training state and buffers of a kind that the others lack."""
    kept, statements = dict(tensors), dict[tuple[str, str], None]()
    for keyword, pattern in _NOT_WEIGHTS.items():
        if any(pattern.search(name_of(path)) for path in others):
            continue
        for path in tensors:
            name = name_of(path)
            if path in kept and (found := pattern.search(name)):
                del kept[path]
                start, end = found.span()
                # Slots lie either beside each weight or all in one place.
                text = f"*{escaped(name[start - 1 :])}" if start and end == len(name) else escaped(name[:end])
                statements[keyword, text + ".*" * name.startswith(".", end)] = None
    return kept, list(statements)


def original_of(series: Series, side: int, pairing: Pairing) -> Match | None:
    """The match of the tensor that this one is tied to or, by its name, a copy of. `side` is 0 for the source."""

    def is_named_alike(other: Series) -> bool:
        ours, theirs = (pairing.names[each].parts for each in (series, other))
        is_in_a_layer = any(re.search(r"[0-9*]$", part) for part in (*ours[:-1], *theirs[:-1]))
        return other.shape == series.shape and ours[-_SAME_ENDING:] == theirs[-_SAME_ENDING:] and not is_in_a_layer

    plain = [match for match in pairing.matches if not match.is_fusion]
    tied = (match for match in plain if match.series[side].tensors == series.tensors)
    named_alike = (match for match in plain if is_named_alike(match.series[side]))
    return next(tied, None) or next(named_alike, None)


def copy_for(target: Series, pairing: Pairing) -> Match | None:
    """How a tensor of the template's may be made from one that the source has once."""
    doubt = "The source has no such tensor, but may tie it to this one."
    if (original := original_of(target, 1, pairing)) is not None:
        is_tied = original.targets[0].tensors == target.tensors
        match = Match(original.sources, (target,), doubts=[*original.doubts, *([] if is_tied else [doubt])])
        match.options = [(replace(rule, target=replace(rule.target, series=target)),) for (rule,) in original.options]
        return match
    for table in (each for match in pairing.matches for each in match.sources if each.size == target.size):
        are_tables = all(_is_vocabulary(pairing.names[each].words) for each in (table, target))
        if are_tables and plain_options(table, target):
            return Match((table,), (target,), doubts=[doubt])
    return None


def _is_vocabulary(words: frozenset[str]) -> bool:
    return "head" in words or ("embedding" in words and words.isdisjoint(("position", "segment", "relative")))
