"""Making transforms from specs, and applying them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._contract.entries import Entry
from .._contract.registry import Registry
from .._contract.specs import Option, bind, parameters, parse, split_spec
from .._io.location import Location
from .._ir.checkpoint import Checkpoint
from .._ir.errors import Error, explaining
from .context import open_input
from .operation import Operation

#: A function that gives a new checkpoint and reads no tensor data.
Transform = Callable[[Checkpoint], Checkpoint]
Makers = Mapping[type, Callable[[str], Any]]


def transform_options(entry: Entry) -> dict[str, Option]:
    return {name: option for name, option in parameters(entry.load()).items() if name != "context"}


def as_list(transforms: Iterable[str | Transform]) -> list[str | Transform]:
    """One spec or function may stand by itself."""
    return [transforms] if isinstance(transforms, str) or callable(transforms) else list(transforms)


def check(spec: str, registry: Registry) -> None:
    """Refuse a mistake in a spec, without opening anything that it names."""
    _values(*_bound(spec, registry), {Checkpoint: str, Location: str})


def build(spec: str, operation: Operation) -> Transform:
    """Call a spec's factory. Other checkpoints among its parameters are opened at its `step`, if it has one."""
    entry, given = _bound(spec, operation.registry)
    step = next(iter(given.get("step", ())), None)
    makers: Makers = {Checkpoint: lambda text: open_input(operation, text, step=step), Location: operation.locate_file}
    values = {"context": [operation.context], **_values(entry, given, makers)}
    arguments: list[Any] = []
    keywords: dict[str, Any] = {}
    for option in parameters(entry.load()).values():
        found = values.get(option.name, [] if option.many else [option.default])
        if option.positional:
            arguments += found
        else:
            keywords[option.name] = found[0]
    transform: Transform = entry.load()(*arguments, **keywords)
    return transform


def _bound(spec: str, registry: Registry) -> tuple[Entry, dict[str, list[str]]]:
    name, words = split_spec(spec)
    if name is None:
        raise Error(f"the transform {spec!r} lacks a name", remedy="`ckport plugins` lists them.")
    entry = registry.transforms[name]
    entry.require()
    return entry, bind(name, words, transform_options(entry))


def _values(entry: Entry, given: dict[str, list[str]], makers: Makers) -> dict[str, list[Any]]:
    options = [option for option in transform_options(entry).values() if option.name in given]
    return {option.name: [parse(entry.name, option, text, makers) for text in given[option.name]] for option in options}


def apply(ckpt: Checkpoint, transforms: Iterable[str | Transform], subject: object, operation: Operation) -> Checkpoint:
    chain = as_list(transforms)
    names = [split_spec(each)[0] if isinstance(each, str) else None for each in chain]
    for position, transform in enumerate(chain):
        operation.following = tuple(names[position + 1 :])
        if isinstance(transform, str):
            label, plugin = transform, f"the transform {operation.registry.transforms.get(names[position] or '')}"
        else:
            label, plugin = getattr(transform, "__name__", type(transform).__name__), "it"
        with explaining(f"apply '{label}' to", subject, plugin=plugin):
            result = (build(transform, operation) if isinstance(transform, str) else transform)(ckpt)
            if not isinstance(result, Checkpoint):
                raise Error(f"it returned a {type(result).__name__}, not a Checkpoint.")
        ckpt = result.with_metadata(details={})  # they described what was read
    return ckpt
