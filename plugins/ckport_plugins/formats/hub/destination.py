"""Whether `from_pretrained` will take the new weights from the destination, and build the right model for them."""

from collections.abc import Collection, Mapping

from ckport import Data, Location, note

from ...model_config import Config, encode_config, main_dtype, stated_dtype
from .config import contradictions, differ_only_in_dtype, differences, try_parse, with_dtype
from .names import ADAPTER, SAFETENSORS, Name, suffix_of
from .weights import Weights


def note_rivals(
    directory: Location, there: Mapping[str, Name], name: Name, suffix: str, *, brought: Collection[str]
) -> None:
    """Note the weights that are `there` and stay. `brought` are the files that come from the source."""
    new = name.file(suffix)
    for file, other in there.items():
        is_replaced = other == name and suffix_of(file) == suffix
        if is_replaced or other.variant != name.variant or file in brought:
            continue
        instead = f"from_pretrained will load {directory / file}, which stays, and not {new}."
        if other == name and suffix == SAFETENSORS:
            note(f"from_pretrained prefers the new {new} to {directory / file}.")
        elif other == name:
            note(f"{instead} Remove it, or write to another directory.", loss=True)
        elif name.stem != ADAPTER and (other.stem != ADAPTER or _is_adapters_alone(directory, brought)):
            note(f"{instead} To replace it, name {directory / other.file(suffix)} as the destination.", loss=True)


def _is_adapters_alone(directory: Location, brought: Collection[str]) -> bool:
    """Beside a base model's config, an adapter is loaded on top of that model's weights, and not in their place."""
    names = {*directory.names(), *brought}
    return Name(ADAPTER).config in names and Name().config not in names


def with_cast_dtype(source: Data, weights: Weights) -> Data:
    """The source's config, with the dtype that a cast has given the weights. Otherwise it stays to the byte."""
    config, dtype = try_parse(source), main_dtype(weights.tensors)
    if config is None or dtype is None or not weights.is_cast or with_dtype(config, dtype) == config:
        return source
    return encode_config(with_dtype(config, dtype))


def settle_config(
    source: Data | None, place: Location, weights: Weights, *, may_renew: bool, as_read: Location | None = None
) -> bool:
    """Whether the source's config is to be written at `place`. Notes what the one that ends up there gets wrong.

    `as_read` is the file that it came from, before a transform such as `pad` edited it.
    """
    own = None if source is None else try_parse(source)
    final = None if source is None else try_parse(with_cast_dtype(source, weights))
    is_written = source is not None
    if place.is_file():
        old = try_parse(place.data())
        earlier = try_parse(as_read.data()) if as_read is not None and as_read.is_file() else None
        is_written = may_renew and _is_outdated(old, final, earlier, main_dtype(weights.tensors))
        final = final if is_written else old
    if final is not None and (fault := _fault(final, own, weights)):
        note(f"{place} does not fit the weights: {fault}. Correct it before loading them.", loss=True)
    return is_written


def _is_outdated(old: Config | None, new: Config | None, as_read: Config | None, dtype: str | None) -> bool:
    """Whether `old` is the same config, from before the transforms changed it or gave the tensors `dtype`."""
    if old is None or new is None:
        return False
    is_same = differ_only_in_dtype(old, new) or (as_read is not None and differ_only_in_dtype(old, as_read))
    return old != new and is_same and stated_dtype(new) in (dtype, None)


def _fault(config: Config, own: Config | None, weights: Weights) -> str | None:
    is_own = own is not None and differ_only_in_dtype(config, own)
    faults = list(contradictions(config, weights.tensors, weights.before if is_own else None))
    if own is not None and not is_own and weights.has_same_shapes:
        faults += differences(config, own)
    dtype, stated = main_dtype(weights.tensors), stated_dtype(config)
    # Variants share one config. And many published models are stored in another dtype than theirs states.
    is_as_published = own is not None and stated_dtype(own) == stated and not weights.is_cast
    if dtype and stated and dtype != stated and weights.name.variant is None and not is_as_published:
        faults.append(f"its dtype is {stated}, but the tensors are {dtype}")
    return next(iter(faults), None)
